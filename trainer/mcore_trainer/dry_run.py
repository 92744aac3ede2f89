"""Reports on a job that has passed its checks, with no Ray, GPU or weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from .memory import Estimate, peak
from .train import Job


def dry_run(job: Job) -> str:
    with closing(job.rewards):
        return "\n".join([*_data(job), *_rewards(job), *_memory(job)])


def _data(job: Job) -> Iterator[str]:
    for name, prompts in {"Training": job.prompts, "Validation": job.held_out}.items():
        longest = max((len(prompt.ids) for prompt in prompts), default=0)
        yield f"{name}: {len(prompts)} prompts of up to {longest} tokens"
    yield f"Steps: {job.steps}"


def _rewards(job: Job) -> Iterator[str]:
    """A response may be anything, so the function has to cope with these two."""
    prompts = list({x.data_source: x for x in reversed(job.prompts + job.held_out)}.values())
    empty = job.rewards.score(prompts, [""] * len(prompts))
    truths = job.rewards.score(prompts, [str(prompt.ground_truth) for prompt in prompts])
    for prompt, nothing, truth in zip(prompts, empty, truths, strict=True):
        yield (
            f"Reward for {prompt.data_source}: {nothing['score']:g} for an empty response, "
            f"{truth['score']:g} for the bare ground truth"
        )


def _memory(job: Job) -> Iterator[str]:
    estimate = Estimate(job.config, job.sources)
    yield (
        f"Estimated GiB on each of {estimate.gpus} GPU(s), in {estimate.dtype} with "
        f"TP={estimate.tp} PP={estimate.pp} CP={estimate.cp} EP={estimate.ep}:"
    )
    items = estimate.items()
    for item in items:
        when = f"  only while the {item.only_in} runs" if item.only_in else ""
        yield f"  {item.name:<28}{item.bytes / 2**30:8.2f}{when}"
    # The cache shrinks to what is free, so the rest decides whether the job fits.
    yield f"  {'peak':<28}{peak(items) / 2**30:8.2f}"
    yield f"  {'peak without the KV cache':<28}{peak(items[:-1]) / 2**30:8.2f}"
