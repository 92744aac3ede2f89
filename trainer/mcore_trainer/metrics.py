"""What a step reports, under verl's names."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch

from .algorithms.advantages import sample_sums
from .batch import Batch, Fields
from .config.schema import Data
from .data import Prompt

logger = logging.getLogger(__name__)

Metrics = dict[str, float]


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"timing_s/{phase}"] = time.perf_counter() - start


def means(rows: Sequence[Metrics]) -> Metrics:
    """The mean under each name, over the rows that have it."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}


def batch_metrics(batch: Batch, data: Data) -> Metrics:
    fields, responses = batch.fields, batch.response_lengths
    prompts = batch.lengths - responses
    spreads = {
        "critic/score": sample_sums(fields["scores"], responses),
        "critic/rewards": sample_sums(fields["rewards"], responses),
        **{f"critic/{x}": fields[x] for x in ("advantages", "returns", "values") if x in fields},
        "prompt_length": prompts.float(),
        "response_length": responses.float(),
    }
    gap = fields["rollout_log_probs"] - fields["old_log_probs"]
    probability_gap = (fields["rollout_log_probs"].exp() - fields["old_log_probs"].exp()).abs()
    metrics = {
        **{
            f"{name}/{statistic}": getattr(values, statistic)()
            for name, values in spreads.items()
            for statistic in ("mean", "max", "min")
        },
        "prompt_length/clip_ratio": (prompts == data.max_prompt_length).float().mean(),
        "response_length/clip_ratio": (responses == data.max_response_length).float().mean(),
        "actor/entropy": fields["entropy"].mean(),
        "training/rollout_probs_diff_max": probability_gap.max(),
        "training/rollout_probs_diff_mean": probability_gap.mean(),
        "training/rollout_log_probs_diff_max": gap.abs().max(),
        "training/rollout_log_probs_diff_mean": gap.abs().mean(),
        "perf/total_num_tokens": batch.lengths.sum(),
    }
    if "values" in fields:
        unexplained = (fields["returns"] - fields["values"]).var()
        metrics["critic/vf_explained_var"] = 1 - unexplained / (fields["returns"].var() + 1e-5)
    return {name: float(value) for name, value in metrics.items()}


def update_metrics(terms: Fields, weights: torch.Tensor) -> Metrics:
    """Losses are aggregated as they were for the gradient; diagnostics are means over tokens."""
    return {
        name: float(values @ weights if name.endswith("_loss") else values.float().mean())
        for name, values in terms.items()
        if name not in ("log_probs", "entropy")
    }


def validation_metrics(prompts: Sequence[Prompt], results: Sequence[Metrics], n: int) -> Metrics:
    """Means by data source. The core variable is `acc` if the reward gives one, else `reward`."""
    by_source = defaultdict(list)
    for prompt, result in zip(prompts, results, strict=True):
        by_source[prompt.data_source].append({"reward": result["score"], **result})
    metrics = {}
    for source, rows in by_source.items():
        variables = means(rows)
        # A mean over only the answers that could be parsed, say, would flatter the model.
        if partial := [name for name in variables if not all(name in row for row in rows)]:
            logger.warning("Not reported for %s, as some rewards lack them: %s", source, partial)
            variables = {name: x for name, x in variables.items() if name not in partial}
        core = "acc" if "acc" in variables else "reward"
        for name, mean in variables.items():
            metrics[f"val-{'core' if name == core else 'aux'}/{source}/{name}/mean@{n}"] = mean
    return metrics
