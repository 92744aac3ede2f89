"""One step of PPO or GRPO, and validation."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .alerts import Alerts
from .algorithms.advantages import at_last_token, continuing, gae, gae_of_kept, grpo, sample_sums
from .algorithms.correction import correct
from .algorithms.kl import kl_estimate, next_kl_coefficient
from .algorithms.losses import token_weights
from .batch import Batch, Fields
from .config.schema import Config, Update
from .data import Prompt
from .errors import InputError
from .generations import Generation, describe, texts_of
from .metrics import Metrics, batch_metrics, means, timed, update_metrics, validation_metrics
from .rewards.overlong import with_reward
from .rewards.pool import Rewards
from .rewards.process import Result
from .rollout.interface import Completion, Sampling

if TYPE_CHECKING:
    from .workers.group import WorkerGroup
    from .workers.worker import Worker


class PPO:
    """Holds no weights. It drives a group of workers, or a single one in this process."""

    def __init__(
        self,
        config: Config,
        workers: WorkerGroup | Worker,
        rewards: Rewards,
        tokenizer: Any,
        stop_tokens: frozenset[int],
    ) -> None:
        self._config = config
        self._workers = workers
        self._rewards = rewards
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        self._alerts = Alerts(config, tokenizer, stop_tokens)
        rollout = config.rollout
        self._sampling = Sampling(
            config.data.max_response_length,
            *(rollout.temperature, rollout.top_k, rollout.top_p),
            stop_tokens=frozenset() if rollout.ignore_eos else stop_tokens,
        )
        self._kl_coefficient = config.algorithm.kl_ctrl.kl_coef
        self._generations: dict[str, list[Generation]] = {}
        self.unfinished_updates = 0
        """The optimizer steps that a step made before it raised."""

    def state(self) -> dict[str, Any]:
        """All that one step leaves for the next, apart from the workers, in JSON's types."""
        return {"kl_coefficient": self._kl_coefficient}

    def restore(self, state: Mapping[str, Any]) -> None:
        """A fixed KL coefficient is a setting, so the config's value wins."""
        if self._config.algorithm.kl_ctrl.type == "adaptive":
            self._kl_coefficient = state["kl_coefficient"]

    def take_generations(self) -> dict[str, list[Generation]]:
        """The latest `rollout` and `validation` samples, once, if the config has a use for them."""
        taken, self._generations = self._generations, {}
        return taken

    def step(self, number: int, prompts: Sequence[Prompt]) -> Metrics:
        """Steps are numbered from 1. Whatever can refuse a step comes before its first update."""
        config, workers, n = self._config, self._workers, self._config.rollout.n
        metrics: Metrics = {}
        correction = config.algorithm.rollout_correction
        updates_actor = number >= config.trainer.critic_warmup
        with timed(metrics, "gen"):
            completions = workers.generate([x.tokens for x in prompts], n, self._sampling, number)
            samples = [prompt for prompt in prompts for _ in range(n)]
            batch = Batch.of([x.ids for x in samples], completions)
        fields = batch.fields
        with timed(metrics, "reward"):
            results = self._score(samples, completions, "rollout")
            scores = torch.tensor([x["reward"] for x in results])
            fields["scores"] = fields["rewards"] = at_last_token(scores, batch.response_lengths)
            self._alerts.check_rewards(number, scores)
        if correction.bypass_mode:
            fields["old_log_probs"] = fields["rollout_log_probs"]
        elif not (updates_actor and self._update_gives_old_log_probs):
            with timed(metrics, "old_log_prob"):
                fields |= _as_old(workers.score(batch, "actor"))
        if config.has_reference:
            with timed(metrics, "ref"):
                fields["ref_log_probs"] = workers.score(batch, "ref")["log_probs"]
        if config.algorithm.use_kl_in_reward:
            metrics |= self._penalise_kl(batch)
        if critic_first := config.has_critic and self._is_scoring_pass(config.critic):
            fields["goes_on"] = continuing(batch.response_lengths)
            with timed(metrics, "update_critic"):
                metrics |= self._update(batch, "critic", config.critic, number)
        elif config.has_critic:
            with timed(metrics, "values"):
                fields |= workers.score(batch, "critic")
        with timed(metrics, "adv"):
            if correction.compares:
                gap = fields["old_log_probs"] - fields["rollout_log_probs"]
                fields |= correct(gap, batch.response_lengths, correction)
                self._alerts.check_rejection(number, fields.get("kept"))
            fields["advantages"], fields["returns"] = self._advantages(batch)
        if config.has_critic and not critic_first:
            with timed(metrics, "update_critic"):
                metrics |= self._update(batch, "critic", config.critic, number)
        if updates_actor:
            with timed(metrics, "update_actor"):
                metrics |= self._update(batch, "actor", config.actor, number)
        self.unfinished_updates = 0
        return metrics | batch_metrics(batch, config.data)

    def validate(self, prompts: Sequence[Prompt]) -> Metrics:
        options = self._config.rollout.val_kwargs
        sampling = replace(self._sampling, **options.model_dump(exclude={"n"}))
        completions = self._workers.generate(
            [x.tokens for x in prompts], options.n, sampling, keep_routes=False
        )
        samples = [prompt for prompt in prompts for _ in range(options.n)]
        results = self._score(samples, completions, "validation")
        return validation_metrics(samples, results, options.n)

    def _is_scoring_pass(self, update: Update) -> bool:
        """With a single optimizer step, its own forward pass is the scoring pass."""
        config = self._config
        once = update.ppo_epochs == 1 and update.ppo_mini_batch_size == config.data.train_batch_size
        return once and not update.shuffle and not config.algorithm.rollout_correction.compares

    @property
    def _update_gives_old_log_probs(self) -> bool:
        needed_first = self._config.algorithm.use_kl_in_reward
        return self._is_scoring_pass(self._config.actor) and not needed_first

    def _score(
        self, samples: list[Prompt], completions: list[Completion], kind: str
    ) -> list[Result]:
        config, trainer = self._config, self._config.trainer
        texts = self._texts([x.tokens for x in completions])
        scored = zip(self._rewards.score(samples, texts), completions, strict=True)
        results = [with_reward(result, len(x.tokens), config.reward) for result, x in scored]
        wanted = {
            "rollout": trainer.rollout_data_dir,
            "validation": trainer.validation_data_dir or trainer.log_val_generations,
        }
        if wanted[kind]:
            rows = zip(samples, texts, results, strict=True)
            self._generations[kind] = [
                describe(*row, self._tokenizer, self._rewards.redact) for row in rows
            ]
        return results

    def _texts(self, responses: Sequence[Sequence[int]]) -> list[str]:
        self._alerts.check_special_tokens(responses)
        if not (skip := self._config.reward.skip_special_tokens):
            responses = [x[:-1] if x[-1] in self._stop_tokens else x for x in responses]
        return texts_of(responses, self._tokenizer, skip_special_tokens=skip)

    def _penalise_kl(self, batch: Batch) -> Metrics:
        algorithm, fields, lengths = self._config.algorithm, batch.fields, batch.response_lengths
        kl = kl_estimate(fields["old_log_probs"], fields["ref_log_probs"], algorithm.kl_penalty)
        coefficient, mean = self._kl_coefficient, float((sample_sums(kl, lengths) / lengths).mean())
        fields["rewards"] = fields["scores"] - coefficient * kl
        self._kl_coefficient = next_kl_coefficient(coefficient, mean, len(batch), algorithm.kl_ctrl)
        return {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coefficient}

    def _advantages(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        algorithm, fields, lengths = self._config.algorithm, batch.fields, batch.response_lengths
        if algorithm.adv_estimator == "gae":
            inputs = fields["rewards"], fields["values"], lengths, algorithm.gamma, algorithm.lam
            if "kept" not in fields:
                return gae(*inputs)
            if not fields["kept"].any():
                raise InputError(
                    "Rejection left no token of the batch. Widen "
                    "algorithm.rollout_correction.rollout_rs_threshold."
                )
            return gae_of_kept(*inputs, fields["kept"])
        n, divide = self._config.rollout.n, algorithm.norm_adv_by_std_in_grpo
        advantages = grpo(fields["rewards"], lengths, n, divide)
        return advantages, advantages

    def _update(self, batch: Batch, role: str, update: Update, number: int) -> Metrics:
        scale_factor = update.loss_scale_factor or self._config.data.max_response_length
        shuffler = random.Random(f"{update.data_loader_seed}/{number}")
        rows: list[Metrics] = []
        for _ in range(update.ppo_epochs):
            order = torch.arange(len(batch))
            if update.shuffle:
                order = torch.tensor(shuffler.sample(range(len(batch)), len(batch)))
            for chosen in order.split(update.ppo_mini_batch_size * self._config.rollout.n):
                mini = batch.select(chosen)
                weights = token_weights(
                    mini.response_lengths,
                    update.loss_agg_mode,
                    scale_factor,
                    mini.fields.get("kept"),
                )
                mini.fields["weights"] = weights
                terms, scalars = self._workers.update(mini, role)
                self.unfinished_updates += not scalars["skipped_updates"]
                if role == "actor" and not rows:  # Only this pass has the sampler's weights.
                    gap = terms["log_probs"] - mini.fields["rollout_log_probs"]
                    self._alerts.check_sampler_gap(number, gap)
                rows.append(update_metrics(terms, weights) | scalars)
        if role == "actor" and "old_log_probs" not in batch.fields:
            batch.fields |= _as_old(terms)
        if role == "critic":
            batch.fields.setdefault("values", terms["vpred_mean"])
        self._workers.advance_schedule(role)
        return {f"{role}/{name}": value for name, value in means(rows).items()}


def _as_old(scores: Fields) -> Fields:
    return {"old_log_probs": scores["log_probs"], "entropy": scores["entropy"]}
