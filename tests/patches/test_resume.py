"""A job that is saved and loaded goes on exactly as one that never stopped."""

import copy
import tempfile
from functools import partial

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from torch.testing import assert_close

from mcore_compat import has_te, process_groups
from support.patches import assert_needed, in_gate, release_in
from support.training import inputs, tiny_gpt, wrapped

pytestmark = pytest.mark.mcore

torch_adam = pytest.mark.skipif(distrib_optimizer.HAVE_APEX_OR_TE, reason="needs torch's Adam")


def since(release):
    return pytest.mark.skipif(release_in(f"<{release}"), reason=f"needs megatron-core {release}")


class Job:
    def __init__(self, seed=0, steps=0, dtype=torch.float32, **ddp):
        self.model = tiny_gpt(seed, dtype=dtype)
        self.ddp = wrapped(
            self.model, use_distributed_optimizer=True, grad_reduce_in_fp32=True, **ddp
        )
        precision = {"bf16": dtype == torch.bfloat16, "params_dtype": dtype}
        config = OptimizerConfig(lr=0.01, use_distributed_optimizer=True, **precision)
        self.optimizer = get_megatron_optimizer(config, [self.ddp])
        self.train(steps)

    def train(self, steps):
        for step in range(steps):
            self.ddp.zero_grad_buffer()
            self.optimizer.zero_grad()
            self.ddp(*inputs(step)).float().square().mean().backward()
            self.ddp.finish_grad_sync()
            self.optimizer.step()
        return dict(self.model.named_parameters())

    def shards(self, **options):
        model = self.model.sharded_state_dict(metadata={"dp_cp_group": process_groups().dp})
        return {"model": model, "optimizer": self.optimizer.sharded_state_dict(model, **options)}


def through_a_file(old, new, folder):
    old.optimizer.save_parameter_state(f"{folder}/moments.pt")
    new.model.load_state_dict(old.model.state_dict())
    new.optimizer.load_state_dict(copy.deepcopy(old.optimizer.state_dict()))
    new.optimizer.load_parameter_state(f"{folder}/moments.pt")


def through_shards(old, new, folder, **options):
    dist_checkpointing.save(old.shards(**options), folder)
    state = dist_checkpointing.load(new.shards(is_loading=True, **options), folder)
    new.model.load_state_dict(state["model"])
    new.optimizer.load_state_dict(state["optimizer"])


def named(name):
    return partial(through_shards, metadata={"distrib_optim_sharding_type": name})


@pytest.fixture
def resume(tmp_path):
    def run(transfer, steps_before_loading=0, **options):
        old, new = Job(0, 3, **options), Job(1, steps_before_loading, **options)
        transfer(old, new, tempfile.mkdtemp(dir=tmp_path))
        assert_close(new.train(2), old.train(2), atol=0, rtol=0, msg="the runs part")

    return run


@torch_adam
def test_each_parameter_counts_its_own_steps(resume):
    run = partial(resume, through_a_file)
    assert_needed("optimizer_shared_step", run, AssertionError, "the runs part")


@torch_adam
def test_moments_load_without_a_step_count(resume):
    run = partial(resume, through_a_file, dtype=torch.bfloat16)
    assert_needed("optimizer_loaded_step", run, KeyError, "step")


@torch_adam
@since("0.16")
def test_the_saved_step_count_wins_over_the_loading_optimizers(resume):
    run = partial(resume, named("dp_reshardable"), steps_before_loading=1, dtype=torch.bfloat16)
    assert_needed("optimizer_loaded_step", run, AssertionError, "the runs part")


@torch_adam
def test_a_new_optimizer_has_a_state_dict_and_then_trains_as_ever():
    def run():
        job = Job()
        assert {x["step"] for x in job.optimizer.state_dict()["optimizer"]["param_groups"]} == {0}
        assert_close(job.train(2), Job().train(2), atol=0, rtol=0, msg="the runs part")

    assert_needed("optimizer_fresh_state", run, AssertionError, "^$")


def test_the_default_format_resumes(resume):
    if not in_gate("optimizer_default_format"):
        pytest.skip("this release takes its own default")
    run, message = partial(resume, through_shards), "flattened_range is not supported"
    assert_needed("optimizer_default_format", run, CheckpointingException, message)


@since("0.15")
def test_a_chosen_format_is_kept(resume):
    chosen = {"distrib_optim_sharding_type": "fully_reshardable"}
    shards = Job().shards(metadata=chosen)["optimizer"]
    assert shards["param_state_sharding_type"] == "fully_reshardable"
    resume(named("fully_reshardable"))


@since("0.15")
def test_padded_buckets_resume_in_the_fully_reshardable_format(resume):
    run = partial(resume, named("fully_reshardable"), overlap_grad_reduce=True, bucket_size=100)
    run()
    assert_needed("optimizer_bucket_padding", run, AssertionError, "the runs part")


@pytest.mark.skipif(has_te(), reason="needs Transformer Engine to be absent")
def test_a_step_needs_no_fp8():
    assert_needed("optimizer_without_fp8", partial(Job, steps=1), RuntimeError, "FP8")


def test_a_sharded_checkpoint_is_written(tmp_path):
    def run():
        old, new, folder = tiny_gpt(0), tiny_gpt(1), tempfile.mkdtemp(dir=tmp_path)
        groups = {"metadata": {"dp_cp_group": process_groups().dp}}
        dist_checkpointing.save(old.sharded_state_dict(**groups), folder)
        new.load_state_dict(dist_checkpointing.load(new.sharded_state_dict(**groups), folder))
        assert_close(dict(new.named_parameters()), dict(old.named_parameters()), atol=0, rtol=0)

    assert_needed("checkpoint_writer", run, RuntimeError, "serialization_format")
