"""LoRA by merging: each adapted weight holds `base + alpha / rank * B @ A`.

So every layer, fused or not, and the sampler run as they do without LoRA. The gradient of a merged
weight is turned into those of A and B as soon as it is known.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from mcore_compat.kernels.matmul import matmul_fp32

from ..errors import InputError, reading
from .names import Part

FOLDER = "lora_adapter"
Targets = str | Sequence[str]
PartsOf = Callable[[Mapping[str, torch.Tensor]], dict[str, Part]]
# Not linear layers in transformers, or without a gradient.
_NEVER = re.compile(r"embed_tokens|lm_head|\.mlp\.gate$|\.experts\.|\.indexer\.")


class _Pair(torch.nn.Module):
    """The adapter of one transformers module, which may be some rows of an mcore weight."""

    def __init__(self, module: str, part: Part, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.module, self.part, self.base = module, part, part.read()
        (outputs, inputs), device = part.shape, self.base.device
        a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        self.a = torch.nn.Parameter(a.to(device))
        self.b = torch.nn.Parameter(torch.zeros(outputs, rank, device=device))


class Adapter(torch.nn.Module):
    """fp32 factors for the `weights` that `targets` names. `parts_of` says how they are stored."""

    def __init__(
        self,
        weights: Mapping[str, torch.Tensor],
        parts_of: PartsOf,
        rank: int,
        alpha: float,
        targets: Targets,
        excluded: Targets,
    ) -> None:
        super().__init__()
        self._rank, self._alpha, self._parts_of = rank, alpha, parts_of
        self._merged: list[torch.Tensor] = []
        self.pairs = torch.nn.ModuleList()
        generator = torch.Generator().manual_seed(0)  # All ranks start alike.
        for name, parts in _chosen(weights, parts_of, targets, excluded).items():
            pairs = [_Pair(module, part, rank, generator) for module, part in parts.items()]
            self.pairs.extend(pairs)
            self._merged.append(weights[name].requires_grad_())
            weights[name].register_post_accumulate_grad_hook(partial(self._project, name, pairs))
        self._last_merged = self._factors()

    def _factors(self) -> torch.Tensor:
        return torch.cat([factor.detach().flatten() for factor in self.parameters()])

    @torch.no_grad()
    def merge(self) -> None:
        """Bring the weights up to date. mcore's optimizers leave no other trace of a step."""
        if (factors := self._factors()).equal(self._last_merged):
            return
        dither = torch.Generator(factors.device).manual_seed(0)  # Alike in every merge and rank.
        for pair in self._pairs():
            merged = torch.addmm(pair.base.float(), pair.b, pair.a, alpha=self._alpha / self._rank)
            if pair.base.dtype == torch.bfloat16:
                _round_without_bias(merged, dither)
            pair.part.write(merged)
        self._last_merged = factors

    def _project(self, name: str, pairs: list[_Pair], weight: torch.Tensor) -> None:
        assert weight.grad is not None
        parts, weight.grad = self._parts_of({name: weight.grad}), None
        factors, grads = [], []
        for pair in pairs:
            grad = parts[f"{pair.module}.weight"].read(copy=False)
            a, b = (x.detach().to(grad.dtype) for x in (pair.a, pair.b))
            factors += [pair.a, pair.b]
            grads += [matmul_fp32(b.T, grad), matmul_fp32(grad, a.T)]
        torch._foreach_mul_(grads, self._alpha / self._rank)
        torch.autograd.backward(factors, grads)  # So that DDP's hooks see them.

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A DDP wrapper or an optimizer that is built inside keeps nothing for merged weights."""
        for weight in self._merged:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            for weight in self._merged:
                weight.requires_grad_(True)

    def _pairs(self) -> list[_Pair]:
        return list(self.pairs)  # type: ignore[arg-type]

    def save(self, folder: Path, base_model: str, multimodal: bool) -> None:
        """In PEFT's format, which names modules as transformers builds them, not as stored."""
        layers = "model.language_model.layers." if multimodal else "model.layers."
        pairs = {layers + pair.module.partition(".layers.")[2]: pair for pair in self._pairs()}
        tensors = {
            f"base_model.model.{module}.lora_{letter}.weight": factor.detach().cpu()
            for module, pair in pairs.items()
            for letter, factor in {"A": pair.a, "B": pair.b}.items()
        }
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self._rank,
            "lora_alpha": self._alpha,
            "target_modules": list(pairs),
        }
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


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
