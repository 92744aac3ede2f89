"""Stock MLA layers on Transformer Engine's (TE's) attention back ends, against fp32."""

import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from megatron.core.transformer.enums import AttnBackend

from mcore_patches.check import reference
from mcore_patches.check.layers import mla_layer
from mcore_patches.check.outcome import layer_outcome, random_inputs, reference_outcome
from mcore_patches.fixes.mla import flash
from support.kernels import relative_error
from support.layouts import RECOMPUTE, packed_params
from support.patches import fault_shown, release_in, skipping, status_of

pytestmark = [pytest.mark.mcore, pytest.mark.te]
LENGTHS = (389, 1210, 143, 677)


def te_choice():
    return sys.modules[flash._TE_ATTENTION]._attention_backends


@pytest.fixture(params=["cudnn", "flash"])
def backend(request, monkeypatch):
    if request.param == "flash" and not find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    monkeypatch.setenv("NVTE_FUSED_ATTN", str(int(request.param == "cudnn")))
    te_choice()["backend_selection_requires_update"] = True
    yield request.param
    te_choice()["backend_selection_requires_update"] = True


forced_flash = pytest.mark.parametrize("backend", ["flash"], indirect=True)


build = partial(mla_layer, torch.bfloat16, True)


def run(layer, align):
    """Outputs and gradients for one pack, or with `align=None` for its sequences one by one."""

    def forward(x):
        if align is None:
            return torch.cat([layer(sequence, None)[0] for sequence in x.split(LENGTHS)])
        params, padded = packed_params(LENGTHS, align)
        real = torch.cat([torch.arange(p) < n for p, n in zip(padded, LENGTHS, strict=True)])
        real = real.to(x.device)
        pack = x.new_ones(sum(padded), 1, 512).index_put((real,), x)
        return layer(pack, None, packed_seq_params=params)[0][real]

    return layer_outcome(layer, forward, *random_inputs(layer, LENGTHS))


def worst_error(actual, expected):
    return torch.tensor([relative_error(actual[name], x) for name, x in expected.items()]).max()


def with_oracle(**fields):
    layer = build(**fields)
    return layer, reference_outcome(layer, reference.mla, LENGTHS, *random_inputs(layer, LENGTHS))


@pytest.mark.parametrize("recompute", ["none", "core_attn+mla_up_proj"])
def test_gradients_are_within_one_percent_packed_and_then_unpacked(backend, recompute):
    from transformer_engine.pytorch.utils import get_cudnn_version

    layer, expected = with_oracle(**RECOMPUTE[recompute])
    widths = []
    layer.core_attention.fused_attention.register_forward_pre_hook(
        lambda _, args: widths.append(args[2].shape[-1])
    )
    for align in (1, 8, None):
        error = worst_error(run(layer, align), expected)
        print(f"\nerror: {backend}, cuDNN {get_cudnn_version()}, align {align}: {error:.4f}")
        assert error < 0.01
        assert te_choice()["use_flash_attention" if backend == "flash" else "use_fused_attention"]
        assert layer.core_attention.hidden_size_per_attention_head_v == 128
    assert set(widths) == (set() if backend == "flash" else {128})


@pytest.mark.parametrize("kind", ["hybrid", "fused"])
def test_other_hosts_take_packs(kind, backend):
    if not release_in(">=0.17"):
        pytest.skip("needs a release that has both")
    if kind == "fused":
        layer = build(spec_options={"mla_down_proj_fusion": True})
        assert type(layer).__name__ == "FusedMLASelfAttention"
    else:
        layer = build()
        layer.config.experimental_attention_variant = "gated_delta_net"
    assert worst_error(run(layer, 8), run(layer, None)) < 0.01


@pytest.mark.parametrize("backend", ["cudnn"], indirect=True)
def test_stock_padding_gives_wrong_gradients_on_cudnn_9_14(backend):
    from transformer_engine.pytorch.utils import get_cudnn_version

    if get_cudnn_version()[:2] != (9, 14) or not release_in(">=0.18"):
        pytest.skip("needs cuDNN 9.14 and a release that pads")
    layer, expected = with_oracle()
    with skipping("mla_value_unpadded"):
        error = worst_error(run(layer, 1), expected)
    print(f"\nerror: stock: {error:.4f}")
    assert error > 0.1
    fault_shown("mla_value_unpadded")


@forced_flash
@pytest.mark.parametrize(("name", "align"), [("flash_padded_pack", 8), ("mla_value_flash", 1)])
def test_flash_attn_finds_no_back_end_without_the_patch(name, align, backend, monkeypatch):
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")  # As attention_backend=flash does.
    layer, applied = build(), status_of(name).state == "applied"
    run(layer, align)
    with skipping(name):
        if applied:
            with pytest.raises(ValueError, match="No dot product attention backend"):
                run(layer, align)
            fault_shown(name)
        else:
            run(layer, align)


def test_forcing_flash_attn_is_logged_once(caplog, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    assert status_of("mla_flash_advice").state == "applied"
    flash._advise.cache_clear()
    build()
    assert "flash-attn is forced" not in caplog.text
    for _ in range(2):
        build(attention_backend=AttnBackend.flash)
    assert caplog.text.count("flash-attn is forced") == 1
