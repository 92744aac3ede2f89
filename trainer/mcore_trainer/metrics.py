"""What a step reports, under verl's names."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from .algorithms.advantages import sample_sums
from .batch import Batch, Fields
from .config.schema import Data
from .data import Prompt
from .rewards.process import Result

logger = logging.getLogger(__name__)

Metrics = dict[str, float]


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"timing_s/{phase}"] = time.perf_counter() - start


def means(rows: Sequence[Metrics]) -> Metrics:
    """The mean under each name, over the rows that have it. `fmean` raises on inf and -inf."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}


def batch_metrics(batch: Batch, data: Data) -> Metrics:
    fields, responses = batch.fields, batch.response_lengths
    prompts = batch.lengths - responses
    kept = fields.get("kept", slice(None))
    estimates = {x: fields[x][kept] for x in ("advantages", "returns", "values") if x in fields}
    spreads = {
        "critic/score": sample_sums(fields["scores"], responses),
        "critic/rewards": sample_sums(fields["rewards"], responses),
        **{f"critic/{name}": values for name, values in estimates.items() if len(values)},
        "prompt_length": prompts.float(),
        "response_length": responses.float(),
    }
    metrics = {
        **{
            f"{name}/{statistic}": getattr(values, statistic)()
            for name, values in spreads.items()
            for statistic in ("mean", "max", "min")
        },
        "prompt_length/clip_ratio": (prompts == data.max_prompt_length).float().mean(),
        "response_length/clip_ratio": (responses == data.max_response_length).float().mean(),
        "perf/total_num_tokens": batch.lengths.sum(),
    }
    if "entropy" in fields:  # Bypass mode has no scoring pass.
        metrics |= {"actor/entropy": fields["entropy"].mean(), **_gap_metrics(batch)}
    if len(estimates.get("values", ())) > 1:
        unexplained = (estimates["returns"] - estimates["values"]).var()
        metrics["critic/vf_explained_var"] = 1 - unexplained / (estimates["returns"].var() + 1e-5)
    return {name: float(value) for name, value in metrics.items()}


def _gap_metrics(batch: Batch) -> Fields:
    """How far the sampler is from the learner, and what rollout correction did about it."""
    fields = batch.fields
    gap = fields["rollout_log_probs"] - fields["old_log_probs"]
    probability_gap = (fields["rollout_log_probs"].exp() - fields["old_log_probs"].exp()).abs()
    metrics = {
        "training/rollout_probs_diff_max": probability_gap.max(),
        "training/rollout_probs_diff_mean": probability_gap.mean(),
        "training/rollout_log_probs_diff_max": gap.abs().max(),
        "training/rollout_log_probs_diff_mean": gap.abs().mean(),
        "rollout_corr/kl": gap.mean(),
        "rollout_corr/k3_kl": (torch.expm1(-gap) + gap).mean(),
    }
    if (weights := fields.get("rollout_is_weights")) is not None:
        metrics["rollout_corr/rollout_is_mean"] = weights.mean()
        effective = weights.mean().square() / weights.square().mean()
        metrics["rollout_corr/rollout_is_eff_sample_size"] = effective
    if "kept" in fields:
        rejected = (~fields["kept"]).float()
        touched = sample_sums(rejected, batch.response_lengths) > 0
        metrics["rollout_corr/rollout_rs_masked_fraction"] = rejected.mean()
        metrics["rollout_corr/rollout_rs_seq_masked_fraction"] = touched.float().mean()
    return metrics


def update_metrics(terms: Fields, weights: torch.Tensor) -> Metrics:
    """Losses are aggregated as they were for the gradient; diagnostics are means over tokens."""
    evenly = (weights > 0) / (weights > 0).sum().clamp(min=1)
    return {
        name: float(values.float() @ (weights if name.endswith("_loss") else evenly))
        for name, values in terms.items()
        if name not in ("log_probs", "entropy")
    }


def _statistics(values: torch.Tensor) -> Metrics:
    """Of `[prompts, n]` values. Best and worst of k are expectations for draws with replacement."""
    n = values.shape[1]
    statistics = {f"mean@{n}": values.mean()}
    if n > 1:
        statistics[f"std@{n}"] = values.std(dim=1, correction=0).mean()
        rising = values.sort().values.mean(dim=0)
        for k in sorted({min(2**power, n) for power in range(1, n.bit_length() + 1)}):
            chances = torch.linspace(0, 1, n + 1, dtype=values.dtype).pow(k).diff()
            statistics[f"best@{k}/mean"] = rising @ chances
            statistics[f"worst@{k}/mean"] = rising.flip(0) @ chances
    return {name: float(value) for name, value in statistics.items()}


def validation_metrics(prompts: Sequence[Prompt], results: Sequence[Result], n: int) -> Metrics:
    """By data source, for `n` samples in a row of each prompt.

    The core variable is `acc` if the reward gives one, else `reward`.
    """
    by_source = defaultdict(list)
    for prompt, result in zip(prompts, results, strict=True):
        by_source[prompt.data_source].append(
            {name: x for name, x in result.items() if not isinstance(x, str)}
        )
    metrics = {}
    for source, rows in by_source.items():
        names = list(dict.fromkeys(name for row in rows for name in row))
        # A mean over only the answers that could be parsed, say, would flatter the model.
        if partial := [name for name in names if not all(name in row for row in rows)]:
            logger.warning("Not reported for %s, as some rewards lack them: %s", source, partial)
            names = [name for name in names if name not in partial]
        core = "acc" if "acc" in names else "reward"
        for name in names:
            values = torch.tensor([row[name] for row in rows], dtype=torch.float64).view(-1, n)
            for statistic, value in _statistics(values).items():
                is_core = name == core and statistic in (f"mean@{n}", f"best@{n}/mean")
                metrics[f"val-{'core' if is_core else 'aux'}/{source}/{name}/{statistic}"] = value
    return metrics
