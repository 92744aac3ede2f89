"""Real verl on top of the drop-in import. Ray is imported here, but never started."""

import gc
import math
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.multi_latent_attention import MultiLatentAttention
from torch.testing import assert_close
from verl.models.mcore import model_forward, patch

import mcore_compat
from mcore_trainer import load_model
from support.gradients import oracle_outcome, outcome
from support.jobs import ROOT, user_environment
from support.layouts import DEVICE, ON_GPU, RECOMPUTE
from support.models import available, random_sequences
from support.patches import assert_needed, fault_shown, reapply, release_in, skipping
from support.stock import packed_log_probs, save_for_stock, stock_model

pytestmark = pytest.mark.mcore
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def fresh_patches():
    yield
    reapply()


def script(name, *arguments, skip=""):
    command = [sys.executable, "-m", f"support.{name}", *map(str, arguments)]
    environment = user_environment(MCORE_PATCHES_SKIP=skip, GLOO_SOCKET_IFNAME="lo")
    return subprocess.run(
        command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True
    )


def test_the_megatron_engine_imports():
    assert import_module("verl.workers.engine").MegatronEngine is not None
    (name,) = [x for x in vars(patch) if x.startswith("apply_patch_megatron_v012")]
    assert_needed("verl_import", lambda: vars(patch)[name](), ModuleNotFoundError, "async_utils")


def test_models_can_be_unwrapped():
    def run():
        layer = torch.nn.Linear(1, 1)
        assert import_module("verl.utils.megatron_utils").unwrap_model([layer]) == [layer]

    assert_needed("verl_unwrap", run, TypeError, "isinstance")


def test_training_hooks_can_be_registered(checkpoint):
    def run():
        model = mcore_compat.data_parallel(load_model(checkpoint("llama")))
        optimizer = mcore_compat.Optimizer(model, lr=0.1).megatron
        import_module("verl.utils.megatron_utils").register_megatron_training_hooks(
            [model], optimizer
        )
        assert model.config.grad_scale_func == optimizer.scale_loss

    assert_needed("verl_unwrap", run, TypeError, "unsupported operand")


def through_verl(model, sequences):
    tokens = torch.nested.as_nested_tensor([x.to(DEVICE) for x in sequences], layout=torch.jagged)

    def score(logits, label):
        return {"scores": logits.log_softmax(-1).gather(-1, label[..., None]).squeeze(-1)}

    forward = getattr(model_forward, "gptmodel_forward_model_engine", None)
    forward = forward or model_forward.gptmodel_forward_no_padding  # Its name in verl 0.7.1.
    output = forward(model, tokens, {}, score, {"label": tokens})
    return torch.cat([x[:-1] for x in output["scores"].unbind()])


@pytest.mark.parametrize("name", available("mla", "dsa", "qwen3_5", "gdn2"))
def test_packs_through_verls_forward(name, tmp_path):
    plain = {"rope_parameters": None, "tie_word_embeddings": False}
    folder, sequences = save_for_stock(name, tmp_path, **plain), random_sequences(13, 5, 20)
    patch.apply_patch()
    spec = {"spec": mcore_compat.block_spec} if name == "dsa" else {}  # With transformers' indexer.
    actual = outcome(stock_model(folder, **spec), through_verl, sequences)
    assert_close(actual, oracle_outcome(folder, sequences), **TOLERANCE)


def test_verls_mla_patch_would_replace_ours():
    ours = MultiLatentAttention.forward
    patch.apply_patch()
    assert MultiLatentAttention.forward is ours
    with skipping("verl_mla"), pytest.MonkeyPatch.context() as restore:
        mla = sys.modules[MultiLatentAttention.__module__]
        for owner, name in [
            (MultiLatentAttention, "forward"),
            (mla.MLASelfAttention, "get_query_key_value_tensors"),
        ]:
            restore.setattr(owner, name, vars(owner)[name])
        patch.apply_patch()
        replaced = MultiLatentAttention.forward.__module__ == patch.__name__
    assert replaced == release_in("<0.16.2")
    if replaced:
        fault_shown("verl_mla")


@pytest.mark.parametrize("recompute", ["core_attn", "uniform"])
def test_recompute_with_qk_layernorm(recompute, tmp_path):
    folder, sequences = save_for_stock("qwen3", tmp_path), random_sequences(13, 5)
    for _ in range(2):
        patch.apply_patch_megatron_recomputation_backward()
    model = stock_model(folder, mcore_compat.block_spec, **RECOMPUTE[recompute])
    assert_close(
        outcome(model, packed_log_probs, sequences), oracle_outcome(folder, sequences), **TOLERANCE
    )


def test_verls_own_recompute_fails(tmp_path):
    done = script("verl_recompute", save_for_stock("qwen3", tmp_path), skip="verl_recompute")
    assert done.returncode != 0
    if release_in(">=0.21"):
        assert "has no attribute 'detach_variable'" in done.stderr
    else:
        assert "backward begins" in done.stdout
    fault_shown("verl_recompute")


def test_recompute_keeps_no_activation_from_step_to_step(tmp_path):
    folder = save_for_stock("mla_moe", tmp_path)

    def kept():
        model, sizes = stock_model(folder, mcore_compat.block_spec, **RECOMPUTE["uniform"]), []
        inputs = []
        model.decoder.layers[1].register_forward_pre_hook(
            lambda _, args, kwargs: inputs.append([*args, kwargs.get("hidden_states")][0]),
            with_kwargs=True,
        )
        for _ in range(3):
            packed_log_probs(model, random_sequences(40)).sum().backward()
            recomputed = inputs.pop()  # Whoever holds it, as an MoE layer's graph does.
            inputs.clear()
            gc.collect()
            live = [x for x in gc.get_objects() if type(x) is torch.Tensor]
            sizes.append(sum(x.untyped_storage().nbytes() for x in live))
            del live
        return sizes, recomputed.numel(), recomputed.grad is None

    assert kept()[1:] == (40 * 64, False)
    patch.apply_patch_megatron_recomputation_backward()
    sizes, *rest = kept()
    assert rest == [0, True]
    assert sizes[2] <= sizes[1]


@pytest.mark.skipif(release_in("<0.16"), reason="needs megatron-core 0.16")
def test_mtp_trains_through_verls_patches():
    from verl.models.mcore import mtp_patch

    def run():
        torch.manual_seed(0)
        fields = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "mtp_num_layers": 1}
        fields |= {
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "use_cpu_initialization": not ON_GPU,
        }
        config = mcore_compat.transformer_config(dtype=torch.float32, use_te=False, **fields)
        spec = mcore_compat.block_spec(config)
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False)
        model = GPTModel(
            config, spec, 50, 16, position_embedding_type="rope", mtp_block_spec=mtp
        ).to(DEVICE)
        mtp_patch.patch_postprocess(model)
        mtp_patch.patch_mtp_layer_checkpointed_forward(model)
        assert mtp_patch.patch_mtp_layer_get_embeddings(model)
        tokens, positions = (
            torch.arange(1, 9, device=DEVICE)[None],
            torch.arange(8, device=DEVICE)[None],
        )
        logits = model(
            tokens, positions, None, labels=tokens, loss_mask=torch.ones(1, 8, device=DEVICE)
        )
        assert_close(logits, model(tokens, positions, None))
        (logits.sum() * 0).backward()  # Only the MTP loss is left.
        assert model.mtp.layers[0].eh_proj.weight.grad.any()
        logged = import_module("verl.utils.megatron_utils").get_megatron_mtp_loss(1)
        assert logged["mtp_losses/mtp_1_loss"] == pytest.approx(math.log(50), rel=0.05)  # Chance.
        # Token 0 occurs only in MTP's shifted input, which verl cuts from the graph.
        assert not model.embedding.word_embeddings.weight.grad[0].any()

    assert_needed("verl_mtp", run, TypeError, "mtp_input_mask")


@pytest.mark.skipif(release_in("<0.14"), reason="needs megatron-core 0.14")
@pytest.mark.parametrize("order", ["ours", "verl"])
def test_router_replay_in_either_order(order):
    done = script("verl_replay", order)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(release_in("<0.21"), reason="older routers pass no keyword")
def test_verls_replay_state_takes_the_routers_keyword():
    state = import_module("verl.utils.megatron.router_replay_patch").RouterReplay
    assert_needed(
        "verl_router_replay", lambda: state(is_mtp_layer=False), TypeError, "is_mtp_layer"
    )


def test_async_save_is_whole_when_the_process_has_ended(tmp_path):
    done = script("verl_save", tmp_path / "ours")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("saved synchronously") == 1
    assert (tmp_path / "ours/latest_checkpointed_iteration.txt").read_text() == "2"
    from support.verl_save import load_step

    assert [load_step(tmp_path / "ours", step) for step in (1, 2)] == [1, 2]
    script("verl_save", tmp_path / "stock", skip="verl_async_save")
    assert (tmp_path / "stock/global_step_1").is_dir()
    assert not (tmp_path / "stock/latest_checkpointed_iteration.txt").exists()
    fault_shown("verl_async_save")
