"""Block-FP8 checkpoints, and training in FP8."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import mcore_compat
from mcore_trainer import load_model, log_probs, save_model
from mcore_trainer.errors import InputError
from mcore_trainer.models import files
from support.fp8 import dequantized, quantize, tensors_of
from support.models import (
    available,
    needs_gdn,
    oracle,
    oracle_log_probs,
    random_sequences,
    save_multimodal,
    save_tiny,
)

pytestmark = pytest.mark.mcore
each_model = pytest.mark.parametrize(
    "name", available("mla_moe", "dsa", "qwen3_next", "qwen3_5_moe")
)
each_scale = pytest.mark.parametrize(
    "scales",
    [{}, {"scale_dtype": torch.bfloat16}, {"scale_fmt": "ue8m0"}],
    ids=["fp32", "bf16", "ue8m0"],
)


def as_bytes(folder):
    return {
        k: (x.dtype, x.shape, x.view(torch.uint8).numpy().tobytes())
        for k, x in tensors_of(folder).items()
    }


@each_model
@pytest.mark.parametrize("split", [False, True])
def test_a_checkpoint_equals_its_twin_in_transformers(name, split, checkpoint, tmp_path):
    (fp8, twin), (tokens,) = quantize(checkpoint(name), tmp_path), random_sequences(30)
    (actual,) = log_probs(load_model(fp8, linear_decoupled_in_proj=split), [tokens])
    assert_close(actual.cpu(), oracle_log_probs(oracle(twin), tokens), atol=1e-4, rtol=1e-4)


@each_model
@each_scale
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_untrained_export_has_the_same_bytes(name, scales, dtype, checkpoint, tmp_path, caplog):
    fp8, _ = quantize(checkpoint(name), tmp_path, **scales)
    save_model(
        load_model(fp8, dtype, linear_decoupled_in_proj=True),
        out := tmp_path / "out",
        quantize=True,
    )
    assert as_bytes(out) == as_bytes(fp8)
    assert {x.name for x in out.iterdir()} == {x.name for x in fp8.iterdir()}
    configs = [json.loads((x / "config.json").read_text()) for x in (out, fp8)]
    assert configs[0] == configs[1]
    assert "rounded to FP8" not in caplog.text


@needs_gdn
@pytest.mark.parametrize("stacked", [False, True])
def test_a_multimodal_one_too_in_shards(stacked, tmp_path, monkeypatch):
    fp8, _ = quantize(save_multimodal("qwen3_5_moe", tmp_path / "bf16", stacked), tmp_path)
    monkeypatch.setattr(files, "SHARD_BYTES", 100_000)
    save_model(load_model(fp8), first := tmp_path / "first", quantize=True)
    assert len(list(first.glob("model-*"))) > 3
    save_model(load_model(first), second := tmp_path / "second", quantize=True)
    assert as_bytes(second) == as_bytes(fp8)


@each_scale
@pytest.mark.parametrize("name", available("mla_moe", "qwen3_5"))
def test_a_trained_export_is_within_fp8_rounding(name, scales, checkpoint, tmp_path, caplog):
    fp8, _ = quantize(checkpoint(name), tmp_path, **scales)
    model = load_model(fp8)
    torch.cat(log_probs(model, random_sequences(30, 20))).sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.03).step()
    save_model(model, tmp_path / "exact")
    save_model(model, tmp_path / "out", quantize=True)
    assert "rounded to FP8" in caplog.text
    trained, stored, before = (tensors_of(tmp_path / x) for x in ("exact", "out", "fp8"))
    assert {k: x.dtype for k, x in stored.items()} == {k: x.dtype for k, x in before.items()}
    assert any(not x.equal(before[k]) for k, x in stored.items() if k.endswith("_scale_inv"))
    for key, values in dequantized(stored).items():
        # Half a step: of three mantissa bits, or of the subnormals under the largest scale.
        tiny = 2**-10 * float(stored.get(f"{key}_scale_inv", torch.zeros(1)).max())
        assert_close(values, trained[key], rtol=2**-4, atol=tiny)
    (tokens,) = random_sequences(20)
    expected = oracle_log_probs(oracle(tmp_path / "exact"), tokens)
    assert_close(log_probs(model, [tokens])[0].cpu(), expected, atol=1e-4, rtol=1e-4)


SCALE = "model.layers.0.mlp.up_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("scale", "config", "message"),
    [
        (None, {}, f"needs both {SCALE}"),
        (torch.ones(2, 2), {}, rf"{SCALE} of shape \(2, 2\) does not scale"),
        (torch.ones(6, 3), {"quantization_config": None}, "unused weights: .*_scale_inv"),
    ],
)
def test_scales_that_do_not_fit_are_named(scale, config, message, checkpoint, tmp_path):
    fp8, _ = quantize(checkpoint("llama"), tmp_path)
    tensors = {k: x.clone() for k, x in (tensors_of(fp8) | {SCALE: scale}).items() if x is not None}
    save_file(tensors, fp8 / "model.safetensors")
    (path := fp8 / "config.json").write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(InputError, match=message):
        load_model(fp8)


def test_fp8_training_says_what_it_needs(checkpoint):
    with pytest.raises(InputError, match="needs Transformer Engine, a GPU and bfloat16"):
        load_model(checkpoint("llama"), fp8="e4m3")


@pytest.mark.te
@pytest.mark.parametrize("name", available("qwen3_5", "qwen3_5_moe"))
def test_fp8_training_follows_bf16(name, tmp_path):
    sizes = {
        **{"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "spread": 0.06},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8},
        **{"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    }
    folder = save_tiny(name, tmp_path, **sizes, tie_word_embeddings=False)
    # Random walks, in packs that need aligning. The loss can fall from log 97 to log 8.
    steps = [[torch.randint(8, [n]).cumsum(0) % 97 for n in (301, 77, 523, 130)] for _ in range(50)]

    def losses(**fields):
        model = load_model(folder, torch.bfloat16, **fields)
        wrapped = mcore_compat.data_parallel(model)
        optimizer = mcore_compat.Optimizer(wrapped, lr=3e-4)
        for sequences in steps:
            (loss := -torch.cat(log_probs(model, sequences)).mean()).backward()
            optimizer.step()
            yield loss.detach()
        in_fp8 = {key for key, module in model.named_modules() if getattr(module, "fp8", 0) is True}
        layer = "decoder.layers.0.self_attention"
        assert (f"{layer}.in_proj_qkvz" in in_fp8) == bool(fields)
        assert f"{layer}.in_proj_ba" not in in_fp8

    bf16, fp8 = torch.stack([*losses()]), torch.stack([*losses(fp8="e4m3")])
    gap = (fp8 / bf16 - 1).abs().max()
    print(f"\nerror: {name}, FP8 against bf16: {gap:.4f}, loss {bf16[0]:.2f} to {bf16[-1]:.2f}")
    assert bf16[-1] < 0.7 * bf16[0]
    assert gap < 0.02
