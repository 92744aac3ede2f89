"""How one checkpoint names its tensors, and what it holds beside the language model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from .fp8 import BlockFP8
from .names import Part

_NESTED = "model.language_model."
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(\w+)\.weight")
_MCORE_EXPERT = re.compile(r"decoder\.(.*\.experts)\.local_experts\.(\d+)\.linear_fc(\d)\.weight")


@dataclass
class Stored:
    prefix: str = "model."
    stacked_experts: bool = False
    carried: dict[str, torch.Tensor] = field(default_factory=dict)
    """Tensors that the model does not use, and that an export keeps."""
    fp8: BlockFP8 | None = None

    @classmethod
    def of(cls, names: Collection[str]) -> Stored:
        nested = any(name.startswith(_NESTED) for name in names)
        stacked = any(x.endswith(".experts.gate_up_proj") for x in names if x.startswith("model."))
        return cls(_NESTED if nested else "model.", stacked)

    def rename(self, parts: dict[str, Part]) -> dict[str, Part]:
        """From the names that `transformers_parts` gives."""
        parts = {re.sub(r"^model\.", self.prefix, name): part for name, part in parts.items()}
        return _stack_experts(parts) if self.stacked_experts else parts

    def stack_of(self, name: str) -> tuple[str, int] | None:
        """For an mcore tensor that is stored in a stack of experts: its name, and the index."""
        if not self.stacked_experts or not (match := _MCORE_EXPERT.fullmatch(name)):
            return None
        kind = "gate_up_proj" if match[3] == "1" else "down_proj"
        return f"{self.prefix}{match[1]}.{kind}", int(match[2])

    def units(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """mcore's tensors in the smallest groups that make up whole stored ones."""
        units: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            key, _ = self.stack_of(name) or (name, 0)
            units[key][name] = tensor
        return list(units.values())


def _stack_experts(parts: dict[str, Part]) -> dict[str, Part]:
    stacks: dict[str, dict[tuple[int, str], Part]] = defaultdict(dict)
    for match in filter(None, map(_EXPERT.fullmatch, list(parts))):
        start, number, kind = match.groups()
        stack = start + ("down_proj" if kind == "down_proj" else "gate_up_proj")
        stacks[stack][int(number), kind] = parts.pop(match[0])
    for name, members in stacks.items():
        views = [members[key].views[0][None] for key in sorted(members)]  # Gate sorts before up.
        experts, (_, rows, columns) = max(members)[0] + 1, views[0].shape
        parts[name] = Part(views, (experts, len(views) // experts * rows, columns))
    return parts


def others(names: Collection[str]) -> set[str]:
    """The tensors of a vision tower, and of multi-token prediction layers."""
    mtp = [
        name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight")
    ]
    return {name for name in names if name.startswith(("model.visual.", "mtp.", *mtp))}
