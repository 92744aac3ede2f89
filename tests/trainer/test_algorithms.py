"""PPO's arithmetic against verl 0.9.1's own functions, which work on padded matrices."""

import math
from types import SimpleNamespace
from typing import get_args

import numpy
import pytest
import torch
from torch.testing import assert_close

from mcore_trainer.algorithms.advantages import gae, gae_of_kept, grpo, whiten
from mcore_trainer.algorithms.correction import correct
from mcore_trainer.algorithms.kl import kl_estimate, next_kl_coefficient
from mcore_trainer.algorithms.losses import policy_terms, token_weights, value_terms
from mcore_trainer.batch import Batch
from mcore_trainer.config.schema import Actor, Aggregation, Correction, Data, KLControl
from mcore_trainer.metrics import batch_metrics, means, update_metrics
from support.verl import core_algos, functions

LENGTHS = torch.tensor([1, 37, 8, 2, 16, 17, 1, 33, 5, 9, 40, 3])
MASK = torch.arange(40) < LENGTHS[:, None]
each_mode = pytest.mark.parametrize("mode", get_args(Aggregation))


@pytest.fixture(scope="module")
def verl():
    return core_algos()


def matrices(count, scale=1.0):
    return [torch.randn(MASK.shape) * scale * MASK for _ in range(count)]


def assert_same_loss(ours, theirs, leaf):
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(loss, leaf)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.99, 0.95), (0.5, 0.0), (0.0, 1.0)])
def test_gae(gamma, lam, verl):
    rewards, values = matrices(2)
    expected = verl.compute_gae_advantage_return(rewards, values, MASK.float(), gamma, lam)
    actual = gae(rewards[MASK], values[MASK], LENGTHS, gamma, lam)
    assert_close(list(actual), [x[MASK] for x in expected])


def test_whitening(verl):
    values = matrices(1)[0] * 5 + 3
    assert_close(whiten(values[MASK]), verl.verl_F.masked_whiten(values, MASK)[MASK])


@pytest.mark.parametrize("reward", [0.7, 0.1, -1 / 3, 123456.7])
@pytest.mark.parametrize("size", [3, 7, 8, 64])
def test_equal_rewards_give_no_advantage_at_all(reward, size):
    rewards, lengths = torch.full([size], reward), torch.ones(size, dtype=torch.long)
    for divide in (True, False):
        assert not grpo(rewards, lengths, size, divide).any()
    assert not gae(rewards, torch.zeros(size), lengths, 1.0, 1.0)[0].any()


def test_gae_on_one_token():
    advantages, returns = gae(torch.tensor([2.0]), torch.tensor([0.5]), torch.tensor([1]), 1.0, 1.0)
    assert (advantages.tolist(), returns.tolist()) == ([0], [2])


def test_the_mean_of_opposite_infinities_is_no_error():
    assert math.isnan(means([{"loss": math.inf}, {"loss": -math.inf}])["loss"])


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("divide", [True, False])
def test_grpo(size, divide, verl):
    (rewards,) = matrices(1)
    rewards[:4] = 0
    expected, _ = verl.compute_grpo_outcome_advantage(
        rewards, MASK, numpy.arange(12) // size, norm_adv_by_std_in_grpo=divide
    )
    assert_close(grpo(rewards[MASK], LENGTHS, size, divide), expected[MASK])


@pytest.mark.parametrize("kind", ["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"])
@pytest.mark.parametrize("suffix", ["", "+"])
def test_kl_estimators(kind, suffix, verl):
    leaf = torch.cat([torch.randn(50), torch.tensor([-30.0, 30, -5, 15])]).requires_grad_()
    reference, weights = torch.randn(2, 54)
    ours, theirs = (f(leaf, reference, kind + suffix) for f in (kl_estimate, verl.kl_penalty))
    assert_close(ours, theirs)
    assert_same_loss(ours @ weights, theirs @ weights, leaf)


def test_adaptive_kl(verl):
    theirs, ours = verl.AdaptiveKLController(0.1, 0.05, 100), 0.1
    control = KLControl(type="adaptive", target_kl=0.05, horizon=100)
    for kl in (0.2, 0.055, 0.0, 0.048):
        theirs.update(kl, 64)
        ours = next_kl_coefficient(ours, kl, 64, control)
        assert ours == pytest.approx(theirs.value)


@each_mode
@pytest.mark.parametrize("clips", [{}, {"clip_ratio_low": None, "clip_ratio_high": 0.28}])
def test_policy_loss(mode, clips, verl):
    config = Actor(clip_ratio=0.1, entropy_coeff=0.3, use_kl_loss=True, kl_loss_coef=0.7, **clips)
    old, leaf, reference, advantages = matrices(4)
    leaf[1, :2] = torch.tensor([25.0, -25.0])
    leaf.requires_grad_()
    settings = SimpleNamespace(**vars(config), get=vars(config).get, global_batch_info={})
    expected, metrics = verl.compute_policy_loss_vanilla(
        old, leaf, advantages, MASK, mode, settings
    )
    metrics["actor/pg_loss"] = expected.item()
    expected = expected - 0.3 * verl.agg_loss(leaf.cos(), MASK, mode)
    expected = expected + 0.7 * verl.agg_loss(verl.kl_penalty(leaf, reference, "k3"), MASK, mode)

    fields = {"old_log_probs": old, "ref_log_probs": reference, "advantages": advantages}
    flat = {name: values[MASK] for name, values in fields.items()}
    terms = policy_terms(leaf[MASK], leaf[MASK].cos(), flat, config)
    weights = token_weights(LENGTHS, mode, 40)
    assert_same_loss(terms["loss"] @ weights, expected, leaf)
    ours = update_metrics({name: x.detach() for name, x in terms.items()}, weights)
    assert min(metrics["actor/pg_clipfrac"], metrics["actor/pg_clipfrac_lower"]) > 0
    assert {x: ours[x.removeprefix("actor/")] for x in metrics} == pytest.approx(metrics, rel=1e-5)


@each_mode
def test_value_loss(mode, verl):
    leaf, returns, old = matrices(3)
    leaf.requires_grad_()
    expected, clipped = verl.compute_value_loss(leaf, returns, old, MASK, 0.5, mode)
    terms = value_terms(leaf[MASK], {"values": old[MASK], "returns": returns[MASK]}, 0.5)
    assert_same_loss(terms["loss"] @ token_weights(LENGTHS, mode, 40), expected, leaf)
    assert_close(terms["vf_clipfrac"].float().mean(), clipped)


@pytest.mark.parametrize("seed", range(20))
def test_gae_on_random_batches(seed, verl):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 2 ** (seed % 8) + 1, (seed + 8,))
    mask = torch.arange(lengths.max()) < lengths[:, None]
    rewards, values = torch.randn(2, *mask.shape, dtype=torch.float64) * mask
    gamma, lam = torch.rand(2).sqrt().tolist()
    expected = verl.compute_gae_advantage_return(rewards, values, mask.double(), gamma, lam)
    assert_close(
        list(gae(rewards[mask], values[mask], lengths, gamma, lam)), [x[mask] for x in expected]
    )
    kept = mask & (torch.rand(mask.shape) < 0.7)
    kept[0] = False
    expected = verl.compute_gae_advantage_return(rewards, values, kept.double(), gamma, lam)
    actual = gae_of_kept(rewards[mask], values[mask], lengths, gamma, lam, kept[mask])
    assert_close([x[kept[mask]] for x in actual], [x[kept] for x in expected])


def corrected(verl, **settings):
    """Our fields, and verl's weights, mask and metrics, for the same random log-probs."""
    helper = functions(
        "trainer/ppo/rollout_corr_helper.py",
        # Whatever ranks this process has joined, the driver has none.
        torch=SimpleNamespace(**vars(torch) | {"distributed": SimpleNamespace(is_available=bool)}),
        math=math,
        verl_F=verl.verl_F,
        DataProto=SimpleNamespace(from_dict=lambda tensors: tensors["rollout_is_weights"]),
    )
    old, gap = matrices(2, 0.3)
    gap[3] = torch.tensor([25.0, -24.9, *[0] * 38])
    theirs = helper.compute_rollout_correction_and_rejection_mask(
        old, old - gap, MASK.float(), **settings
    )
    fields = {"old_log_probs": old[MASK], "rollout_log_probs": (old - gap)[MASK]}
    gap = fields["old_log_probs"] - fields["rollout_log_probs"]
    return fields | correct(gap, LENGTHS, Correction(**settings)), *theirs


def assert_same_correction_metrics(fields, expected):
    fields = fields | dict.fromkeys(["scores", "rewards", "entropy"], fields["old_log_probs"])
    metrics = batch_metrics(Batch(None, LENGTHS + 1, LENGTHS, fields), Data(train_files="x"))
    ours = {name: x for name, x in metrics.items() if name.startswith("rollout_corr/")}
    assert len(ours) >= 4
    assert ours == pytest.approx({name: expected[name] for name in ours}, rel=1e-4)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("threshold", [1.3, "0.7_1.5"])
@pytest.mark.parametrize("normalize", [False, True])
def test_importance_weights(level, threshold, normalize, verl):
    fields, weights, _, metrics = corrected(
        verl, rollout_is=level, rollout_is_threshold=threshold, rollout_is_batch_normalize=normalize
    )
    assert_close(fields["rollout_is_weights"], weights[MASK])
    if normalize:  # verl reports the mean from before; ours is of the weights that are used.
        metrics["rollout_corr/rollout_is_mean"] = weights[MASK].mean().item()
    assert_same_correction_metrics(fields, metrics)


@pytest.mark.parametrize(
    ("names", "thresholds"),
    [
        *((f"{level}_k1", x) for level in ("token", "seq_sum") for x in (1.3, "0.5_1.1")),
        ("seq_mean_k1", "0.9_1.01"),
        *((f"{level}_k{k}", 0.05) for level in ("token", "seq_mean") for k in (2, 3)),
        *((f"{level}_k{k}", 0.25) for level in ("seq_sum", "seq_max") for k in (2, 3)),
        ("token_k1,seq_max_k2", "0.8_1.4,0.3"),
        ("token_k2, seq_mean_k3", 0.06),
    ],
)
def test_rejection(names, thresholds, verl):
    fields, _, mask, metrics = corrected(verl, rollout_rs=names, rollout_rs_threshold=thresholds)
    assert 0 < mask.sum() < MASK.sum()
    assert fields["kept"].equal(mask[MASK].bool())
    assert_same_correction_metrics(fields, metrics)


@each_mode
def test_the_corrected_policy_loss(mode, verl):
    fields, importance, mask, _ = corrected(
        verl, rollout_is="token", rollout_rs="token_k2,seq_max_k2", rollout_rs_threshold="0.1,0.3"
    )
    old, leaf, advantages = matrices(3)
    leaf.requires_grad_()
    # verl's engine counts a mini-batch's tokens and sequences as they were before rejection.
    counts = {"batch_num_tokens": MASK.sum(), "global_batch_size": len(MASK)}
    config = Actor()
    settings = SimpleNamespace(**vars(config), get=vars(config).get, global_batch_info=counts)
    expected, metrics = verl.compute_policy_loss_vanilla(
        old, leaf, advantages, mask.bool(), mode, settings, importance
    )
    fields |= {"old_log_probs": old[MASK], "advantages": advantages[MASK]}
    terms = policy_terms(leaf[MASK], old[MASK], fields, config)
    weights = token_weights(LENGTHS, mode, 40, fields["kept"])
    assert_same_loss(terms["loss"] @ weights, expected, leaf)
    ours = update_metrics({name: x.detach() for name, x in terms.items()}, weights)
    assert {x: ours[x.removeprefix("actor/")] for x in metrics} == pytest.approx(metrics, rel=1e-5)
