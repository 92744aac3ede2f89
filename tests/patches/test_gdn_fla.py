"""GDN with flash-linear-attention (fla): each release's layout here, and its kernels on a GPU."""

import json
import os
import sys

import pytest
import torch
import torch.nn.functional as F

import mcore_compat
from matrix import install
from mcore_compat.fla import fla_function
from mcore_patches.check.reference import recurrence, unit
from support.gdn import gdn_layer, layer_outcome
from support.jobs import ROOT, run_python
from support.kernels import relative_error
from support.models import needs_gdn, needs_gdn2
from support.patches import fault_shown, skipping, status_of

pytestmark = [pytest.mark.mcore, needs_gdn]
needs_fla = pytest.mark.skipif(not mcore_compat.installed()["fla-core"], reason="needs fla")
each_variant = pytest.mark.parametrize("variant", ["gdn", pytest.param("gdn2", marks=needs_gdn2)])
LENGTHS = 389, 5, 143, 64
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SCRIPT = """
import json, torch, mcore_trainer
mcore_trainer.initialize()
from mcore_compat import gdn_attribute
from support.gdn import gdn_layer, layer_outcome
from support.patches import skipping, status_of

for variant in ["gdn", "gdn2"][: 1 + bool(gdn_attribute("GatedDeltaNet2"))]:
    layer = gdn_layer(variant)
    both = layer_outcome(layer), layer_outcome(layer, packed=False)
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
names = "gdn_fla_moved", "gdn_hopper_backward", "fla_conv_autotune", "fla_l2norm_autotune"
states = {name: status_of(name).state for name in names}
with skipping("gdn_without_fla"):
    home = gdn_attribute("l2norm").__module__
with skipping("gdn_without_fla,gdn_fla_moved"):
    print(json.dumps(states | {"home": home, "stock finds it": gdn_attribute("HAVE_FLA")}))
"""


@pytest.mark.parametrize("version", ["0.4.2", "0.5.2", "0.6.2"])
def test_each_fla_release_is_found_and_fp32_runs_beside_it(version):
    fla = install("fla-core", version)
    paths = os.pathsep.join([str(fla), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    found, moved = (
        json.loads(run_python(SCRIPT, PYTHONPATH=paths).splitlines()[-1]),
        version > "0.6",
    )
    assert found.pop("home").startswith("fla.modules.")
    assert found == {
        "stock finds it": not moved,
        "gdn_fla_moved": "applied" if moved else "skipped",
        "gdn_hopper_backward": "skipped" if moved else "applied",
        "fla_conv_autotune": "skipped" if moved else "applied",
        "fla_l2norm_autotune": "skipped" if moved else "applied",
    }
    if moved:
        fault_shown("gdn_fla_moved")


def kernel_error(variant, width=128):
    """Of the recurrence that mcore calls, in bf16: the worst of its output and its gradients."""
    shape = sum(LENGTHS), 4, width
    q, k, v, grad, rate, erase, write = torch.randn(7, *shape, device="cuda")
    decay = -torch.logspace(-2, 0.5, 4, device="cuda")[:, None] * F.softplus(rate)
    inputs = {"q": unit(q), "k": unit(k), "v": v, "b": erase.sigmoid(), "w": write.sigmoid()}
    inputs = {name: x.bfloat16() for name, x in inputs.items()} | {"g": decay}
    if variant == "gdn":
        inputs |= {"g": decay[..., 0], "beta": inputs.pop("b")[..., 0]}
        del inputs["w"]
    ours = {name: x[None].contiguous().requires_grad_() for name, x in inputs.items()}
    wide = {name: x.float().requires_grad_() for name, x in inputs.items()}
    gates = [wide.get(name) for name in "gbw"]
    if variant == "gdn":
        gates = [wide[name][..., None] for name in ("g", "beta", "beta")]
    parts = (x.split(LENGTHS) for x in (wide["q"] * width**-0.5, wide["k"], wide["v"], *gates))
    expected = torch.cat([recurrence(*sequence)[0] for sequence in zip(*parts, strict=True)])
    kernel = mcore_compat.gdn_attribute(
        "chunk_gated_delta_rule" if variant == "gdn" else "chunk_gdn2"
    )
    boundaries = torch.tensor([0, *LENGTHS], device="cuda").cumsum(0).int()
    output, _ = kernel(**ours, cu_seqlens=boundaries)
    expected.backward(grad.bfloat16().float())
    output.backward(grad.bfloat16()[None])
    pairs = [(output.detach(), expected.detach()), *((ours[x].grad, wide[x].grad) for x in ours)]
    return torch.tensor([relative_error(*pair) for pair in pairs]).max()


@pytest.mark.gpu
@each_variant
@pytest.mark.parametrize("width", [64, 128])
def test_gradients_are_within_one_percent_of_the_recurrence(variant, width):
    error = kernel_error(variant, width)
    print(f"\nerror: {variant} kernel, fla {mcore_compat.installed()['fla-core']}: {error:.4f}")
    assert error < 0.01


@pytest.mark.gpu
@each_variant
def test_a_packed_bf16_layer_is_within_one_percent_of_fp32(variant):
    layer, oracle = (gdn_layer(variant, dtype, **WIDE) for dtype in (torch.bfloat16, torch.float32))
    oracle.load_state_dict(layer.state_dict())
    actual, expected = layer_outcome(layer, LENGTHS), layer_outcome(oracle, LENGTHS, packed=False)
    errors = {name: round(relative_error(actual[name], x), 4) for name, x in expected.items()}
    print(f"\nerror: {variant} layer: {errors}")
    over = [name for name, error in errors.items() if not error < 0.01]
    if (variant, over) == ("gdn2", ["A_log"]) and errors["A_log"] < 0.03:
        pytest.xfail("A_log's gradient sums those of all tokens and channels, which mostly cancel")
    assert over == []


@pytest.mark.gpu
@needs_fla
def test_flas_own_backward_pass_fails_on_hopper():
    hopper = torch.cuda.get_device_capability()[0] == 9
    guarded = mcore_compat.installed()["fla-core"].startswith("0.5")  # 0.4 runs the same kernel.
    if not (hopper and guarded and status_of("gdn_hopper_backward").state == "applied"):
        pytest.skip("needs a Hopper GPU, fla 0.5, and Triton 3.4 to 3.7.0")
    refusal = pytest.raises(RuntimeError, match="on Hopper GPUs produces incorrect results")
    with skipping("gdn_hopper_backward"), refusal:
        kernel_error("gdn", 64)
    fault_shown("gdn_hopper_backward")


@pytest.mark.gpu
@needs_fla
@pytest.mark.parametrize("name", ["fla_conv_autotune", "fla_l2norm_autotune"])
def test_new_pack_sizes_compile_nothing(name, monkeypatch):
    from triton import knobs

    if (status := status_of(name)).state != "applied":
        pytest.skip("this fla does not have the fault")
    assert status.target in sys.modules
    compiled, weight = [], torch.randn(128, 4, device="cuda").bfloat16()
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **_: compiled.append(None))

    def compiles(step):
        compiled.clear()
        x = weight.new_ones(1, step * (1024 if "conv" in name else 65536), 128)
        fla_function("causal_conv1d")(x, weight) if "conv" in name else fla_function("l2norm")(x)
        return bool(compiled)

    compiles(2)
    assert not any(map(compiles, [3, 5, 8]))
    with skipping(status.name):
        assert compiles(7)
