"""mcore's DDP wrapper, optimizer and learning-rate schedule."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.module import MegatronModule


class Slot(NamedTuple):
    """What this rank's optimizer keeps for `span` of a flattened parameter: flat, in fp32."""

    span: slice
    tensors: dict[str, torch.Tensor]
    """`weight`, `exp_avg` and `exp_avg_sq`."""


def data_parallel(model: MegatronModule, *, distributed: bool = False) -> DistributedDataParallel:
    """Wrap a model so that the schedule leaves reduced fp32 gradients in each `main_grad`.

    With `distributed`, each replica gets a share of them, and its `Optimizer` that of the state.
    """
    model.config.finalize_model_grads_func = finalize_model_grads
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=distributed
    )
    return DistributedDataParallel(config=model.config, ddp_config=ddp_config, module=model)


class Optimizer:
    """AdamW with fp32 master weights, clipping and a schedule, for a `data_parallel` model.

    Norm weights and biases get no weight decay. `clip_grad=0` turns clipping off.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        *,
        lr: float,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        clip_grad: float = 1.0,
        warmup_steps: int = 0,
        total_steps: int = 1,
        decay_style: str = "constant",
        min_lr: float = 0.0,
    ) -> None:
        if model.config.fp16:
            raise ValueError("float16 training needs loss scaling; use bfloat16 or float32.")
        self.model = model
        self.is_torn = False
        """Whether a step raised while it changed the weights and moments."""
        config = OptimizerConfig(
            optimizer="adam",
            lr=lr,
            min_lr=min_lr,
            weight_decay=weight_decay,
            adam_beta1=betas[0],
            adam_beta2=betas[1],
            # With 0, most releases would not measure the norm either.
            clip_grad=clip_grad or float("inf"),
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=model.ddp_config.use_distributed_optimizer,
        )
        self.megatron = get_megatron_optimizer(config, [model])
        self._parts = getattr(self.megatron, "chained_optimizers", [self.megatron])
        self._parts = [part for part in self._parts if getattr(part, "optimizer", None)]
        self._allocate_state()
        self.schedule = OptimizerParamScheduler(
            self.megatron,
            init_lr=0.0,
            max_lr=lr,
            min_lr=min_lr,
            lr_warmup_steps=warmup_steps,
            lr_decay_steps=max(total_steps, warmup_steps + 1),
            lr_decay_style=decay_style,
            start_wd=weight_decay,
            end_wd=weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )

    def _allocate_state(self) -> None:
        """Every Adam makes its moments in its first step, so take one that changes nothing."""
        for adam in (part.optimizer for part in self._parts):
            for group in adam.param_groups:
                group["lr"] = 0.0
                for weight in group["params"]:
                    weight.grad = torch.zeros_like(weight)
            adam.step()
            adam.zero_grad()
        self.restart_at(updates=0)

    def restart_at(self, *, updates: int) -> None:
        """Set the count of `updates`, from which Adam corrects its moments."""
        self.updates = updates
        for adam in (part.optimizer for part in self._parts):
            for holder in (*adam.param_groups, *adam.state.values()):
                if torch.is_tensor(holder.get("step")):
                    holder["step"].fill_(updates)
                elif "step" in holder:
                    holder["step"] = updates

    def slots(self) -> dict[torch.Tensor, Slot]:
        """The live state, by parameter: writing to it restores a checkpoint."""
        slots = {}
        for part in self._parts:
            for parameter, main, span in _main_weights(part):
                state = part.optimizer.state[main]
                kept = {"weight": main.detach(), **{x: state[x] for x in ("exp_avg", "exp_avg_sq")}}
                slots[parameter] = Slot(span, {name: x.view(-1) for name, x in kept.items()})
        return slots

    @property
    def gradient_buffers(self) -> list[torch.Tensor]:
        return [x.grad_data for x in (*self.model.buffers, *self.model.expert_parallel_buffers)]

    @property
    def lr(self) -> float:
        """The learning rate that the next `step` uses."""
        return float(self.schedule.get_lr({}))

    def advance_schedule(self, steps: int = 1) -> None:
        """Move the learning rate on along its schedule."""
        self.schedule.step(steps)

    def step(self) -> float:
        """Apply and clear the gradients; return their norm before clipping.

        Gradients that are not finite raise `FloatingPointError` and leave the weights as they are.
        """
        total = torch.stack([buffer.sum() for buffer in self.gradient_buffers]).sum()
        torch.distributed.all_reduce(total)  # All ranks must come to the same decision.
        try:
            if not total.isfinite():
                raise FloatingPointError("The gradients are not finite; no update was made.")
            self.is_torn = True
            _, grad_norm, _ = self.megatron.step()
            self.is_torn = False
            self.updates += 1
        finally:
            self.model.zero_grad_buffer()
            self.megatron.zero_grad()
        return float(grad_norm)


def _main_weights(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, slice]]:
    """Each parameter, the fp32 tensor that Adam updates for it, and the span which that covers."""
    if hasattr(optimizer, "shard_fp32_groups"):
        parameters = chain(*optimizer.model_float16_groups, *optimizer.model_fp32_groups)
        mains = chain(*optimizer.shard_fp32_from_float16_groups, *optimizer.shard_fp32_groups)
        for parameter, main in zip(parameters, mains, strict=True):
            span = optimizer._get_model_param_range_map(parameter)["param"]
            yield parameter, main, slice(span.start, span.end)
    else:
        mains = chain(*getattr(optimizer, "fp32_from_float16_groups", ()))
        halves = dict(zip(mains, chain(*getattr(optimizer, "float16_groups", ())), strict=True))
        for main in chain(*(group["params"] for group in optimizer.optimizer.param_groups)):
            yield halves.get(main, main), main, slice(None)
