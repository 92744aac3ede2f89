"""Tells the user of a job that runs well, but learns nothing or the wrong thing."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .config.schema import Config
from .rewards.redaction import texts_in

logger = logging.getLogger(__name__)

_REMINDERS = (10, 100, 1000)
# Real weights in bf16 have a mean gap of about 0.02, and single tokens reach 1.
_LARGEST_MEAN_GAP, _LARGE_GAP, _LARGEST_SHARE = 0.2, 1.5, 0.01
_RESPONSES_SEARCHED = 32


class Alerts:
    """Each condition is reported when it first holds, and again once it has lasted."""

    def __init__(self, config: Config, tokenizer: Any, stop_tokens: frozenset[int]) -> None:
        self._config = config
        self._streaks: Counter[str] = Counter()
        self._reported: set[str] = set()
        self._hidden: dict[int, str] = {}
        """The special tokens that the user's function might miss, until it is warned of them."""
        self._check_warmup()
        function = config.reward.custom_reward_function
        if function.path and config.reward.skip_special_tokens:
            roles = (getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad", "unk"))
            usual, added = {*stop_tokens, *roles}, tokenizer.added_tokens_decoder
            self._hidden = {k: x.content for k, x in added.items() if x.special and k not in usual}
            texts = list(texts_in(function.reward_kwargs))
            with suppress(OSError):
                texts.append(Path(function.path).expanduser().read_text(errors="replace"))
            named = [k for k, tag in self._hidden.items() if any(tag in text for text in texts)]
            self._report_hidden("The reward function mentions", named)

    def check_special_tokens(self, responses: Sequence[Sequence[int]]) -> None:
        """A tag that half of the responses have is part of their format."""
        if self._hidden:
            some = responses[:: len(responses) // _RESPONSES_SEARCHED + 1]
            counts = Counter(token for x in some for token in self._hidden.keys() & set(x))
            common = [token for token, count in counts.items() if 2 * count >= len(some)]
            self._report_hidden("Responses contain", common)

    def check_rewards(self, step: int, rewards: torch.Tensor) -> None:
        """The samples of a prompt are consecutive."""
        n, same = self._config.rollout.n, bool((rewards == rewards[0]).all())
        advice = (
            "Check the reward function, the ground truths and data.max_response_length against "
            "some responses; trainer.rollout_data_dir keeps them."
        )
        self._note(
            step,
            "rewards",
            same and (len(rewards) > 1 or not rewards[0]),
            f"all rewards are {float(rewards[0]):g}, so they teach the model nothing. {advice}",
        )
        groups = rewards.view(-1, n)
        compares_groups = not self._config.has_critic and n > 1
        self._note(
            step,
            "groups",
            compares_groups and not same and bool((groups == groups[:, :1]).all()),
            f"the rewards within every group are equal, so they give GRPO no advantage. {advice}",
        )

    def check_rejection(self, step: int, kept: torch.Tensor | None) -> None:
        self._note(
            step,
            "rejection",
            kept is not None and not kept.any(),
            "every token was rejected. Widen algorithm.rollout_correction.rollout_rs_threshold.",
        )

    def check_sampler_gap(self, step: int, gap: torch.Tensor) -> None:
        """`gap` is the learner's log-probs less the sampler's, at the same weights."""
        size = gap.abs()
        mean, share = float(size.mean()), float((size > _LARGE_GAP).float().mean())
        self._note(
            step,
            "gap",
            not (mean <= _LARGEST_MEAN_GAP and share <= _LARGEST_SHARE),  # NaN counts too.
            f"the gap between the sampler's and the learner's log-probs is {mean:.2f} on average, "
            f"and above {_LARGE_GAP} for {share:.0%} of tokens; about 0.02 is usual in bf16. The "
            "updates are off-policy. algorithm.rollout_correction can correct for that.",
        )

    def _check_warmup(self) -> None:
        trainer = self._config.trainer
        if trainer.critic_warmup > 1 and not self._config.has_critic:
            logger.warning(
                "trainer.critic_warmup=%d, but GRPO has no critic: the steps before that one "
                "train nothing. Set it to 0.",
                trainer.critic_warmup,
            )
        elif trainer.critic_warmup > (trainer.total_training_steps or trainer.critic_warmup):
            logger.warning(
                "trainer.critic_warmup is beyond trainer.total_training_steps, so the actor is "
                "never trained."
            )

    def _report_hidden(self, lead: str, tokens: Iterable[int]) -> None:
        if tags := [self._hidden[token] for token in sorted(tokens)]:
            self._hidden = {}
            logger.warning(
                "%s %s, but special tokens are removed before a response is scored. Set "
                "reward.skip_special_tokens=false to keep them.",
                lead,
                ", ".join(tags),
            )

    def _note(self, step: int, condition: str, holds: bool, message: str) -> None:
        streak = self._streaks[condition] = self._streaks[condition] + 1 if holds else 0
        if holds and (condition not in self._reported or streak in _REMINDERS):
            self._reported.add(condition)
            lasting = f", for {streak} steps in a row" if streak > 1 else ""
            logger.warning("Step %d%s: %s", step, lasting, message)
