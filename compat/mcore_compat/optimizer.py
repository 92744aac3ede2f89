"""mcore's DDP wrapper, optimizer and learning-rate schedule."""

from __future__ import annotations

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.module import MegatronModule


def data_parallel(model: MegatronModule) -> DistributedDataParallel:
    """Wrap a model so that the schedule leaves reduced fp32 gradients in each `main_grad`."""
    model.config.finalize_model_grads_func = finalize_model_grads
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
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
        )
        self.megatron = get_megatron_optimizer(config, [model])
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

    @property
    def lr(self) -> float:
        """The learning rate that the next `step` uses."""
        return float(self.megatron.param_groups[0]["lr"])

    def advance_schedule(self) -> None:
        """Move the learning rate on by one step of its schedule."""
        self.schedule.step(1)

    def step(self) -> float:
        """Apply and clear the gradients; return their norm before clipping.

        Gradients that are not finite raise `FloatingPointError` and leave the weights as they are.
        """
        buffers = [*self.model.buffers, *self.model.expert_parallel_buffers]
        total = torch.stack([buffer.grad_data.sum() for buffer in buffers]).sum()
        torch.distributed.all_reduce(total)  # All ranks must come to the same decision.
        try:
            if not total.isfinite():
                raise FloatingPointError("The gradients are not finite; no update was made.")
            _, grad_norm, _ = self.megatron.step()
        finally:
            self.model.zero_grad_buffer()
            self.megatron.zero_grad()
        return float(grad_norm)
