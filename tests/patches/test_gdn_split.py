"""GDN's input projection in two parts."""

from dataclasses import replace

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.transformer.identity_op import IdentityOp
from torch.testing import assert_close

from mcore_compat import gdn_class, process_groups
from support.gdn import gdn_layer, layer_outcome
from support.kernels import relative_error
from support.models import needs_gdn, needs_gdn2
from support.patches import skipping

pytestmark = [pytest.mark.mcore, needs_gdn]
SPLIT = {"linear_decoupled_in_proj": True}
TE = {"use_te": True, "dtype": torch.bfloat16}
each_backend = pytest.mark.parametrize(
    "backend", [{}, pytest.param(TE, marks=pytest.mark.te)], ids=["local", "te"]
)


def weights(layer):
    return dict(layer.named_parameters())


def joined(tensors):
    parts = [tensors.pop(f"in_proj_{part}.weight") for part in ("qkvz", "ba")]
    return tensors | {"in_proj.weight": torch.cat(parts)}


@pytest.mark.parametrize("centered", [False, True])
def test_split_computes_what_fused_does(centered):
    norm = {"layernorm_zero_centered_gamma": centered}
    fused, split = gdn_layer(**norm), gdn_layer(**norm, **SPLIT)
    split.load_state_dict(fused.state_dict())
    assert len(split.in_proj_ba.weight) == 8
    assert_close(joined(layer_outcome(split)), layer_outcome(fused), atol=1e-4, rtol=1e-4)


@each_backend
def test_state_dicts_go_from_fused_to_split_and_back_exactly(backend):
    first, split, last = gdn_layer(**backend), gdn_layer(**backend, **SPLIT), gdn_layer(**backend)
    split.load_state_dict(first.state_dict())
    last.load_state_dict(split.state_dict())
    assert_close(weights(last), weights(first), atol=0, rtol=0)


@each_backend
def test_sharded_checkpoints_go_from_fused_to_split_and_back_exactly(backend, tmp_path):
    def shards(layer):
        return layer.sharded_state_dict("gdn.", metadata={"dp_cp_group": process_groups().dp})

    first, split, last = gdn_layer(**backend), gdn_layer(**backend, **SPLIT), gdn_layer(**backend)
    for step, (source, target) in enumerate([(first, split), (split, last)]):
        (folder := tmp_path / str(step)).mkdir()
        dist_checkpointing.save(shards(source), str(folder))
        state = dist_checkpointing.load(shards(target), str(folder), strict="raise_all")
        target.load_state_dict({key.removeprefix("gdn."): x for key, x in state.items()})
    assert_close(joined(weights(split)), weights(first), atol=0, rtol=0)
    assert_close(weights(last), weights(first), atol=0, rtol=0)


def test_without_the_patch_the_option_does_nothing():
    with skipping("gdn_split_projection"):
        assert "in_proj.weight" in weights(gdn_layer(**SPLIT))


def test_a_subclass_with_parts_of_its_own_is_left_alone():
    class Bridged(gdn_class()):
        def __init__(self, config, submodules, **options):
            super().__init__(config, replace(submodules, in_proj=IdentityOp), **options)
            del self.in_proj
            self.in_proj_qkvz, self.in_proj_ba = torch.nn.Linear(2, 3), torch.nn.Linear(2, 1)

    first, second = (gdn_layer(kind=Bridged, **SPLIT) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert second.in_proj_ba.weight.equal(first.in_proj_ba.weight)


@needs_gdn2
def test_gdn2_has_nothing_to_split():
    with pytest.raises(ValueError, match="is for GDN, not for GatedDeltaNet2"):
        gdn_layer("gdn2", **SPLIT)


@pytest.mark.te
@pytest.mark.parametrize("fp8_param", [False, True])
def test_fp8_leaves_beta_and_alpha_in_bf16(fp8_param):
    from megatron.core.fp8_utils import get_fp8_context, is_float8tensor

    fields = TE | SPLIT | {"linear_num_value_heads": 8, "fp8": "e4m3", "fp8_recipe": "blockwise"}
    with get_fp8_context(gdn_layer(**fields, fp8_param=fp8_param).config, is_init=True):
        layer = gdn_layer(**fields, fp8_param=fp8_param)
    assert [is_float8tensor(x.weight) for x in layer.in_proj.parts.values()] == [fp8_param, False]
    x = torch.randn(128, 1, 128, device="cuda", dtype=torch.bfloat16)
    plain, _ = layer.in_proj(x)
    with get_fp8_context(layer.config):
        quantized, _ = layer.in_proj(x)
    assert quantized[..., -16:].equal(plain[..., -16:])
    assert 0.005 < relative_error(quantized.detach(), plain.detach()) < 0.1
