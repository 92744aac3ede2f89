"""Each real fix, made to fail, stops a job that needs it, and spares a job that does not."""

import re
from functools import partial
from importlib import import_module

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import random

from mcore_compat import process_groups
from mcore_patches.fixes import PATCHES
from mcore_patches.fixes.source import ABSORBED
from support.jobs import ROOT, run_python
from support.models import random_sequences, save_tiny
from support.patches import failing, on_three_releases, release_in
from support.stock import packed_log_probs, save_for_stock, stock_model
from support.training import inputs, tiny_gpt, wrapped

pytestmark = on_three_releases()

FIXES = {x.name: x for x in PATCHES if x.kind == "fix" and x.target.startswith("megatron.")}


def train(model, forward=lambda model: model(*inputs())):
    def step(batches, model):
        return forward(model), lambda output: (output.mean(), {})

    sizes = {"num_microbatches": 1, "seq_length": 8, "micro_batch_size": 1}
    get_forward_backward_func()(forward_step_func=step, data_iterator=None, model=[model], **sizes)


def dense(folder=None):
    train(tiny_gpt())


def stock(name, folder):
    plain = {"rope_parameters": None, "tie_word_embeddings": False}
    save = partial(save_tiny, **plain) if name == "qwen3_5" else save_for_stock
    path = folder / name if (folder / name).exists() else save(name, folder / name)
    train(stock_model(path), lambda model: packed_log_probs(model, random_sequences(5, 3)))


def te_attention(folder):
    stock("mla", folder)
    name = "megatron.core.extensions.transformer_engine"
    pytest.importorskip(name, exc_type=ImportError).TEDotProductAttention()


def experts(folder):
    moe = {"num_moe_experts": 4, "moe_ffn_hidden_size": 8, "add_bias_linear": False}
    train(tiny_gpt(**moe))


def optimizer(folder):
    model = wrapped(tiny_gpt(), use_distributed_optimizer=True)
    get_megatron_optimizer(OptimizerConfig(lr=0.1, use_distributed_optimizer=True), [model])


def save(folder):
    (folder / "shards").mkdir()
    shards = tiny_gpt().sharded_state_dict(metadata={"dp_cp_group": process_groups().dp})
    dist_checkpointing.save(shards, str(folder / "shards"))


def allocate(folder):
    import_module("megatron.core.inference.unified_memory").create_unified_mempool()


# By the start of a fix's name: a job that needs it, and whether a dense job does too.
JOBS = {
    "local_attention|loss_fully_masked": (dense, True),
    "dsa_absorbed|dsa_rope_key": (
        lambda _: import_module(ABSORBED).AbsorbedMLASelfAttention(),
        False,
    ),
    "dsa": (partial(stock, "dsa"), False),
    "mla": (partial(stock, "mla"), False),
    "flash": (te_attention, False),
    "gdn": (partial(stock, "qwen3_5"), False),
    "mtp": (lambda _: tiny_gpt(mtp_num_layers=1), False),
    "router|expert|moe": (experts, False),
    "recompute": (lambda _: random.CheckpointWithoutOutput().checkpoint(abs, torch.ones(1)), False),
    "optimizer": (optimizer, False),
    "checkpoint": (save, False),
    "import_without_gpu": (allocate, False),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("guards")


@pytest.mark.parametrize("name", [x for x in FIXES if release_in(FIXES[x].gate.releases)])
def test_a_failed_fix_stops_only_the_job_that_needs_it(name, folder):
    job, all_need_it = next(JOBS[start] for start in JOBS if re.match(start, name))
    with failing(FIXES[name]):
        with pytest.raises(RuntimeError, match=f"MCORE_PATCHES_SKIP={name}"):
            job(folder)
        if not all_need_it:
            dense()


def test_mcore_imports_and_trains_a_dense_model_after_all_other_layers_fixes_have_failed():
    """mcore runs some of its code as it is imported, and that must not meet a guard."""
    names = [x for x in FIXES if re.match("dsa|mla|flash|gdn|mtp|router|expert|moe", x)]
    code = f"""import os, sys
from dataclasses import replace
import mcore_patches, torch
from mcore_patches.engine import Engine, Gate
stale = Gate(">=0", lambda module: module.renamed_upstream)
engine = Engine(replace(x, gate=stale) for x in mcore_patches.PATCHES if x.name in {names})
sys.path.append({str(ROOT / "tests")!r})
del os.environ["MCORE_PATCHES_SKIP"]
engine.apply()
import mcore_trainer
mcore_trainer.initialize()
from support.training import inputs, tiny_gpt
states = {{x.name: x.state for x in engine.status(load=True)}}
tiny_gpt()(*inputs()).sum().backward()
print(states["mla_rope_key_tp"], states["moe_combine_fp32"])
"""
    assert run_python(code, MCORE_PATCHES_SKIP=",".join(names)).endswith("failed failed")
