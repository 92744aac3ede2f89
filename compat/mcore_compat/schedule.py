"""One loss contract over mcore's forward-backward schedules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func

from .parallel import process_groups

MicroBatch = TypeVar("MicroBatch")
Result = TypeVar("Result")


def forward_backward(
    model: torch.nn.Module,
    micro_batches: Sequence[MicroBatch],
    forward: Callable[[torch.nn.Module, MicroBatch], torch.Tensor],
    finish: Callable[[torch.Tensor, MicroBatch], tuple[torch.Tensor | None, Result]],
    *,
    forward_only: bool = False,
) -> list[Result]:
    """Run the schedule of the current layout, and return each micro-batch's result.

    `forward` runs on every pipeline stage. `finish` runs on the last, and returns a scalar loss
    (None with `forward_only`) and a result. The gradient is that of the plain **sum** of the
    losses over all micro-batches and all data- and context-parallel ranks, so a loss that divides
    by a count of the whole batch gives the same gradient for every split.
    """
    # Only mcore's two-value form scales alike on all releases: by CP size over micro-batch count,
    # and in place. DDP then averages over DP and CP.
    scale = len(micro_batches) * process_groups().dp.size()

    def scaled(micro_batch: MicroBatch, output: torch.Tensor) -> tuple[torch.Tensor, Result]:
        loss, result = finish(output, micro_batch)
        return output.new_zeros(()) if loss is None else loss * scale, result

    def step(batches: Iterator[MicroBatch], chunk: torch.nn.Module) -> tuple[torch.Tensor, Any]:
        micro_batch = next(batches)
        return forward(chunk, micro_batch), partial(scaled, micro_batch)

    with torch.set_grad_enabled(not forward_only):
        return get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=iter(micro_batches),
            model=[model],
            num_microbatches=len(micro_batches),
            seq_length=1,  # With variable lengths, stages send each other the real shapes.
            micro_batch_size=1,
            forward_only=forward_only,
        )
