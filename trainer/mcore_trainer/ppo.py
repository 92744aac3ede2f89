"""One step of PPO or GRPO, and validation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .algorithms.advantages import at_last_token, gae, grpo, sample_sums
from .algorithms.kl import kl_estimate, next_kl_coefficient
from .algorithms.losses import token_weights
from .batch import Batch, Fields
from .config.schema import Config, Update
from .data import Prompt
from .metrics import Metrics, batch_metrics, means, timed, update_metrics, validation_metrics
from .rewards import Rewards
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
        rollout = config.rollout
        self._sampling = Sampling(
            config.data.max_response_length,
            *(rollout.temperature, rollout.top_k, rollout.top_p),
            stop_tokens=frozenset() if rollout.ignore_eos else stop_tokens,
        )
        self._kl_coefficient = config.algorithm.kl_ctrl.kl_coef
        self._shuffler = torch.Generator().manual_seed(config.actor.megatron.seed)

    def step(self, number: int, prompts: Sequence[Prompt]) -> Metrics:
        """Steps are numbered from 1."""
        config, workers, n = self._config, self._workers, self._config.rollout.n
        metrics: Metrics = {}
        updates_actor = number >= config.trainer.critic_warmup
        with timed(metrics, "gen"):
            completions = workers.generate([x.tokens for x in prompts], n, self._sampling)
            samples = [prompt for prompt in prompts for _ in range(n)]
            batch = Batch.of([x.tokens for x in samples], completions)
        fields = batch.fields
        with timed(metrics, "reward"):
            scores = torch.tensor([x["score"] for x in self._score(samples, completions)])
            fields["scores"] = fields["rewards"] = at_last_token(scores, batch.response_lengths)
        if not (updates_actor and self._update_gives_old_log_probs):
            with timed(metrics, "old_log_prob"):
                fields |= _as_old(workers.score(batch, "actor"))
        if config.has_reference:
            with timed(metrics, "ref"):
                fields["ref_log_probs"] = workers.score(batch, "ref")["log_probs"]
        if config.has_critic:
            with timed(metrics, "values"):
                fields |= workers.score(batch, "critic")
        with timed(metrics, "adv"):
            if config.algorithm.use_kl_in_reward:
                metrics |= self._penalise_kl(batch)
            fields["advantages"], fields["returns"] = self._advantages(batch)
        if config.has_critic:
            with timed(metrics, "update_critic"):
                metrics |= self._update(batch, "critic", config.critic)
        if updates_actor:
            with timed(metrics, "update_actor"):
                metrics |= self._update(batch, "actor", config.actor)
        return metrics | batch_metrics(batch, config.data)

    def validate(self, prompts: Sequence[Prompt]) -> Metrics:
        options = self._config.rollout.val_kwargs
        sampling = replace(self._sampling, **options.model_dump(exclude={"n"}))
        completions = self._workers.generate([x.tokens for x in prompts], options.n, sampling)
        samples = [prompt for prompt in prompts for _ in range(options.n)]
        return validation_metrics(samples, self._score(samples, completions), options.n)

    @property
    def _update_gives_old_log_probs(self) -> bool:
        """With a single optimizer step, its own forward pass is the scoring pass."""
        config, actor = self._config, self._config.actor
        once = actor.ppo_epochs == 1 and actor.ppo_mini_batch_size == config.data.train_batch_size
        return once and not actor.shuffle and not config.algorithm.use_kl_in_reward

    def _score(self, samples: list[Prompt], completions: list[Completion]) -> list[Metrics]:
        texts = [self._tokenizer.decode(x.tokens, skip_special_tokens=True) for x in completions]
        return self._rewards.score(samples, texts)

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
            return gae(fields["rewards"], fields["values"], lengths, algorithm.gamma, algorithm.lam)
        n, divide = self._config.rollout.n, algorithm.norm_adv_by_std_in_grpo
        advantages = grpo(fields["rewards"], lengths, n, divide)
        return advantages, advantages

    def _update(self, batch: Batch, role: str, update: Update) -> Metrics:
        scale_factor = update.loss_scale_factor or self._config.data.max_response_length
        rows = []
        for _ in range(update.ppo_epochs):
            order = torch.arange(len(batch))
            if update.shuffle:
                order = torch.randperm(len(batch), generator=self._shuffler)
            for chosen in order.split(update.ppo_mini_batch_size * self._config.rollout.n):
                mini = batch.select(chosen)
                weights = token_weights(mini.response_lengths, update.loss_agg_mode, scale_factor)
                mini.fields["weights"] = weights
                terms, scalars = self._workers.update(mini, role)
                rows.append(update_metrics(terms, weights) | scalars)
        if role == "actor" and "old_log_probs" not in batch.fields:
            batch.fields |= _as_old(terms)
        self._workers.advance_schedule(role)
        return {f"{role}/{name}": value for name, value in means(rows).items()}


def _as_old(scores: Fields) -> Fields:
    return {"old_log_probs": scores["log_probs"], "entropy": scores["entropy"]}
