"""LoRA by merging: each adapted weight holds `base + alpha / rank * B @ A`.

So every layer, fused or not, and the sampler run as they do without LoRA. The gradient of a merged
weight is turned into those of A and B as soon as it is known.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from mcore_compat import process_groups
from mcore_compat.collectives import from_each
from mcore_compat.kernels.matmul import matmul_fp32

from ..errors import InputError, reading
from .names import Part
from .shards import Outline, Shard

FOLDER, CONFIG, WEIGHTS = "lora_adapter", "adapter_config.json", "adapter_model.safetensors"
Targets = str | Sequence[str]
PartsOf = Callable[[Mapping[str, torch.Tensor]], dict[str, Part]]
# Not linear layers in transformers, or without a gradient.
_NEVER = re.compile(r"embed_tokens|lm_head|\.mlp\.gate$|\.experts\.|\.indexer\.")


class Lora(NamedTuple):
    rank: int
    alpha: float
    targets: Targets
    excluded: Targets | None


class _Pair(torch.nn.Module):
    """The adapter of one transformers module, which may be some rows of an mcore weight.

    Every tensor-parallel rank holds it whole, and finds a part of its gradient.
    """

    def __init__(self, module: str, shape: Sequence[int], rank: int, device: torch.device) -> None:
        super().__init__()
        self.module, (outputs, inputs) = module, shape
        generator = torch.Generator().manual_seed(zlib.crc32(module.encode()))  # For any layout.
        a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        self.a = torch.nn.Parameter(a.to(device))
        self.b = torch.nn.Parameter(torch.zeros(outputs, rank, device=device))
        for factor in (self.a, self.b):
            factor.sequence_parallel = True  # type: ignore[attr-defined]


class _Merged(NamedTuple):
    shard: Shard
    base: torch.Tensor
    pairs: list[_Pair]


class Adapter(torch.nn.Module):
    """fp32 factors for the `shards` that `targets` names. `parts_of` says how they are stored."""

    def __init__(
        self,
        shards: Mapping[str, Shard],
        parts_of: PartsOf,
        rank: int,
        alpha: float,
        targets: Targets,
        excluded: Targets,
    ) -> None:
        super().__init__()
        self._rank, self._alpha, self._parts_of = rank, alpha, parts_of
        self._merged: list[_Merged] = []
        self.pairs = torch.nn.ModuleList()
        outline = Outline.of(shards.values())
        chosen = _chosen(outline.tensors, parts_of, targets, excluded)
        if len({outline.stages[name] for name in chosen}) < process_groups().pp.size():
            raise InputError("target_modules must name a layer in every pipeline stage.")
        for name in filter(shards.__contains__, chosen):
            weight = shards[name].tensor.requires_grad_()
            pairs = [_Pair(k, part.shape, rank, weight.device) for k, part in chosen[name].items()]
            self.pairs.extend(pairs)
            self._merged.append(merged := _Merged(shards[name], weight.detach().clone(), pairs))
            weight.register_post_accumulate_grad_hook(partial(self._project, merged))
        self._last_merged = self._flat()

    def factors(self) -> dict[str, torch.Tensor]:
        pairs = [pair for merged in self._merged for pair in merged.pairs]
        return {f"{x.module}.lora_{k}": v for x in pairs for k, v in {"A": x.a, "B": x.b}.items()}

    def gathered(self) -> dict[str, torch.Tensor]:
        """The `factors` of all pipeline stages, on the CPU."""
        own = {name: factor.detach().cpu() for name, factor in self.factors().items()}
        return {k: v for theirs in from_each(own, process_groups().pp) for k, v in theirs.items()}

    @property
    def bases(self) -> list[torch.Tensor]:
        return [merged.base for merged in self._merged]

    def rebase(self) -> None:
        """Take the weights' present values as the base. The factors must be untrained."""
        for merged in self._merged:
            merged.base.copy_(merged.shard.tensor.detach())

    def _flat(self) -> torch.Tensor:
        return torch.cat([factor.detach().flatten() for factor in self.parameters()])

    @torch.no_grad()
    def merge(self) -> None:
        """Bring the weights up to date. mcore's optimizers leave no other trace of a step."""
        if (factors := self._flat()).equal(self._last_merged):
            return
        dither = torch.Generator(factors.device).manual_seed(0)  # Alike in every merge and rank.
        for shard, base, pairs in self._merged:
            parts = self._parts_of({shard.name: (change := factors.new_zeros(shard.shape))})
            for pair in pairs:
                parts[f"{pair.module}.weight"].write(pair.b @ pair.a)
            merged = base.float().add(shard.cut(change), alpha=self._alpha / self._rank)
            if base.dtype == torch.bfloat16:
                _round_without_bias(merged, dither)
            shard.tensor.detach().copy_(merged)
        self._last_merged = factors

    def _project(self, merged: _Merged, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        parts = self._parts_of({merged.shard.name: merged.shard.spread(weight.grad, 0.0)})
        weight.grad = None
        factors, grads = [], []
        for pair in merged.pairs:
            grad = parts[f"{pair.module}.weight"].read(copy=False)
            a, b = (x.detach().to(grad.dtype) for x in (pair.a, pair.b))
            factors += [pair.a, pair.b]
            grads += [matmul_fp32(b.T, grad), matmul_fp32(grad, a.T)]
        torch._foreach_mul_(grads, self._alpha / self._rank)
        torch.autograd.backward(factors, grads)  # So that DDP's hooks see them.

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A DDP wrapper or an optimizer that is built inside keeps nothing for merged weights."""
        for merged in self._merged:
            merged.shard.tensor.requires_grad_(False)
        try:
            yield
        finally:
            for merged in self._merged:
                merged.shard.tensor.requires_grad_(True)

    def save(
        self, factors: Mapping[str, torch.Tensor], folder: Path, base_model: str, multimodal: bool
    ) -> None:
        """In PEFT's format, which names modules as transformers builds them, not as stored."""
        layers = "model.language_model.layers." if multimodal else "model.layers."
        factors = {layers + name.partition(".layers.")[2]: x for name, x in factors.items()}
        tensors = {f"base_model.model.{name}.weight": x for name, x in factors.items()}
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self._rank,
            "lora_alpha": self._alpha,
            "target_modules": [x.removesuffix(".lora_A") for x in factors if x.endswith("A")],
        }
        folder.mkdir()
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(config, indent=2))


def _round_without_bias(values: torch.Tensor, dither: torch.Generator) -> None:
    """Move fp32 values to one of their two bf16 neighbours, the nearer one more often.

    Rounding to the nearest would drop an update that is below half a step, as most are for long.
    """
    bits = values.view(torch.int32)
    bits.add_(torch.empty_like(bits).random_(2**16, generator=dither)).bitwise_and_(-(2**16))


def _matches(target: str, names: Sequence[str]) -> bool:
    with reading(f"the module pattern {target!r}"):
        pattern = re.compile(rf"(.*\.)?(?:{'.*' if target == 'all-linear' else target})")
    return any(map(pattern.fullmatch, names))


def _chosen(
    weights: Mapping[str, torch.Tensor], parts_of: PartsOf, targets: Targets, excluded: Targets
) -> dict[str, dict[str, Part]]:
    """For each mcore weight, its modules that a target names, by their own name or by mcore's."""
    targets, excluded = ([x] if isinstance(x, str) else x or () for x in (targets, excluded))
    linear = {
        (module, name.removesuffix(".weight"), re.sub(r"(_qkvz|_ba)?\.weight", "", name)): (
            name,
            part,
        )
        for name, weight in weights.items()
        if weight.dim() == 2
        for key, part in parts_of({name: weight}).items()
        if not _NEVER.search(module := key.removesuffix(".weight"))
    }
    allowed = {k: v for k, v in linear.items() if not any(_matches(x, k) for x in excluded)}
    idle = [target for target in targets if not any(_matches(target, key) for key in allowed)]
    if idle or not targets:
        known = sorted({module.rpartition(".")[2] for module, *_ in allowed})
        raise InputError(f"target_modules: {idle} names no linear layer. There are {known}.")
    chosen: dict[str, dict[str, Part]] = {}
    for key, (name, part) in allowed.items():
        if any(_matches(target, key) for target in targets):
            chosen.setdefault(name, {})[key[0]] = part
    return chosen
