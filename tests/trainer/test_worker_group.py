"""The driver's handle on two workers, in one run of a real, private Ray."""

import subprocess
import sys

import pytest
import torch

from support.jobs import DEMO, user_environment

SECRET = "sk-0f3a9c"


@pytest.fixture(scope="module")
def seen(demo, checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("group")
    settings = [*demo, f"actor_rollout_ref.model.path={checkpoint('qwen3_moe')}"]
    settings += ["trainer.device=cpu", "trainer.n_gpus_per_node=2", "algorithm.adv_estimator=grpo"]
    settings += [f"+reward.custom_reward_function.reward_kwargs.key={SECRET}"]
    script = DEMO.parents[1] / "tests/support/group_case.py"
    command = [sys.executable, "-P", script, out, DEMO / "config.yaml", *settings]
    subprocess.run(command, env=user_environment(), check=True)
    return torch.load(out / "seen.pt", weights_only=False)


def test_the_ranks_store_waits_as_long_as_their_collectives(seen):
    assert seen["setup"]["timeouts"] == (1800, 1800)


def test_the_reward_functions_arguments_do_not_reach_the_workers(seen):
    assert [SECRET.encode() in config for config in seen["setup"]["configs"]] == [False, False]


def test_the_reward_functions_arguments_are_not_in_rays_record_of_the_job(seen):
    assert [SECRET in command for command in seen["setup"]["commands"]] == [False]


def test_the_driver_spends_no_time_on_importing_mcore(seen):
    assert not seen["setup"]["mcore"]


def test_workers_give_their_cache_back_after_a_rollout(seen):
    assert seen["cache"] == [True, False]


def test_routes_stay_off_the_driver_and_are_freed_with_the_batch(seen):
    assert all(x is None for x in seen["routes"]["on the driver"])
    assert seen["routes"]["objects"] > 2
    assert seen["routes"]["objects left"] == 0


def test_each_sample_is_replayed_with_its_own_routes_on_whichever_rank(seen):
    made, taken = seen["routes"]["made"], seen["routes"]["taken"]
    assert len(made[0] + made[1]) == 15
    assert sorted(taken[0] + taken[1]) == sorted(2 * (made[0] + made[1]))  # Scored, then updated.
    assert any(sample not in made[0] for sample in taken[0])


def test_a_rollout_that_needs_no_routes_stores_none(seen):
    assert seen["without_routes"] == ([None] * 15, 0)


def test_after_an_error_in_one_ranks_rollout_the_group_can_save(seen):
    error, in_step, holds_cache, saving = seen["one_rank_fails"]
    assert (error, in_step, holds_cache, saving) == ("InputError", True, False, "returned")


def test_a_call_outlasts_a_handled_signal_and_ends_with_a_handlers_error(seen):
    assert seen["signals"] == [("returned", True), ("GeneratorExit", False)]


@pytest.mark.parametrize("case", ["one_rank_updates", "one_rank_hangs"])
def test_ranks_that_have_parted_are_not_in_step(seen, case):
    assert seen[case] == ("RayTaskError(ZeroDivisionError)", False)
