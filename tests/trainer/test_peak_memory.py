"""Saving and loading take memory by the expert, however many of them a stored tensor has."""

import pytest
import torch
from torch.testing import assert_close

from mcore_trainer import load_model, save_model
from mcore_trainer.models import transfer
from mcore_trainer.models.files import Reader
from mcore_trainer.models.shards import Outline, Shard
from mcore_trainer.models.source import weight_files
from support.fp8 import quantize, tensors_of
from support.models import needs_gdn, save_multimodal
from support.peak import Peak

EXPERT = 2 * 192 * 64 * 4  # Bytes of one expert's gate and up projections, in fp32.
A_FEW_EXPERTS = 8 * EXPERT


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    sizes = {"num_experts": 32, "moe_intermediate_size": 192}
    sizes |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return save_multimodal("qwen3_5_moe", tmp_path_factory.mktemp("stacked"), True, **sizes)


@needs_gdn
def test_saving_stacked_experts(stacked, tmp_path):
    model = load_model(stacked)
    with Peak() as peak:
        save_model(model, tmp_path)
    assert EXPERT <= peak.most < A_FEW_EXPERTS
    assert_close(tensors_of(tmp_path), tensors_of(stacked), atol=0, rtol=0)


@needs_gdn
@pytest.mark.parametrize("fp8", [False, True])
def test_loading_stacked_experts(fp8, stacked, tmp_path):
    folder = quantize(stacked, tmp_path)[0] if fp8 else stacked
    with Peak() as peak:
        model = load_model(folder)
    assert peak.now >= sum(x.nbytes for x in model.parameters())
    assert peak.most - peak.now < A_FEW_EXPERTS


@needs_gdn
def test_fp32_state_of_stacked_experts_both_ways(stacked, tmp_path):
    model = load_model(stacked, torch.bfloat16)
    shards = model.trained_shards()
    state = {name: torch.randn_like(x.tensor, dtype=torch.float32) for name, x in shards.items()}
    with Peak() as peak:
        transfer.write_shards(
            model, shards, lambda x: state[x.name].clone(), tmp_path, dtype=torch.float32
        )
        outline, files = Outline.of(shards.values(), torch.float32), Reader(weight_files(tmp_path))
        for shard, values in transfer.read_shards(model, shards, outline, files.__getitem__):
            assert values.equal(state.pop(shard.name))
    assert not state
    assert peak.most < A_FEW_EXPERTS
    assert files.shapes.items() <= Reader(weight_files(stacked)).shapes.items()


def test_tensors_that_move_in_chunks_arrive_whole(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1300)
    save_model(load_model(checkpoint("qwen3")), tmp_path)
    assert_close(tensors_of(tmp_path), tensors_of(checkpoint("qwen3")), atol=0, rtol=0)


@pytest.mark.parametrize("dim", [0, 1])
def test_chunks_of_a_tensor_parallel_shard(dim):
    """It has two sections, and padding after the second."""
    whole = torch.randn(11, 11)
    local = whole.index_select(dim, torch.tensor([3, 4, 5, 9, 10, 0]))
    shard = Shard("weight", local, (11, 11), dim, ((3, 3), (9, 2)))
    expected = whole.index_fill(dim, torch.tensor([0, 1, 2, 6, 7, 8]), -7.0)
    chunks = [shard.rows(local, range(*x), -7.0) for x in ((0, 2), (2, 4), (4, 10), (10, 11))]
    assert torch.cat(chunks).equal(expected)
