"""The layers that are checked, and the verdict on each."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

import mcore_compat

from . import layers, reference, selection, stack
from .outcome import Formula, layer_outcome, random_inputs, reference_outcome, relative_error

# Relative L2 error, per tensor. bf16's own rounding stays below 1%; known faults start at 20%.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.03}


@dataclass(frozen=True)
class Case:
    title: str
    family: str
    exists: bool
    """In the installed release."""
    build: Callable[..., Any]
    formula: Formula
    lengths: tuple[int, ...]
    prepare: Callable[..., None] | None = None


@dataclass
class Result:
    verdict: Literal["ok", "wrong", "crashed", "absent"]
    back_end: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    """Of the output, and of the gradients of the input and of each weight."""
    cause: str = ""


def _dsa(config: Any, weights: reference.Weights, x: torch.Tensor) -> torch.Tensor:
    return reference.mla(config, weights, x, selection.chosen(x))


def cases() -> list[Case]:
    shrink = 1 if torch.cuda.is_available() else 8
    lengths = tuple(x // shrink for x in (389, 1210, 143, 677))
    has_dsa = hasattr(TransformerConfig, "dsa_indexer_topk")
    has_gdn = bool(mcore_compat.gdn_attribute("GatedDeltaNet"))
    gdn = partial(layers.gdn_layer, linear_key_head_dim=128, linear_value_head_dim=128)

    def dsa(title: str, top_k: int) -> Case:
        build = partial(layers.dsa_layer, dsa_indexer_topk=top_k // shrink)
        return Case(title, "dsa", has_dsa, build, _dsa, lengths, selection.plant)

    return [
        Case("MLA", "mla", True, layers.mla_layer, reference.mla, lengths),
        dsa("DSA, long", 128),
        dsa("DSA, short", 512),  # Up to three times top-k tokens, other kernels run.
        Case("GDN", "gdn", has_gdn, gdn, reference.gdn, (389 // shrink, 5, 143, 64)),
    ]


def _measure(case: Case, dtype: torch.dtype, result: Result) -> None:
    torch.manual_seed(0)
    layer = case.build(dtype=dtype, use_te=mcore_compat.has_te())
    x, grad = random_inputs(layer, case.lengths)
    if case.prepare:
        case.prepare(layer, x, case.lengths)
    expected = reference_outcome(layer, case.formula, case.lengths, x, grad)

    def forward(x: torch.Tensor) -> torch.Tensor:
        pack = mcore_compat.Pack.of(torch.arange(len(x)), case.lengths, x.device)
        output, _ = layer(x, None, packed_seq_params=pack.params)
        result.back_end = stack.back_end(output)
        return output

    actual = layer_outcome(layer, forward, x, grad)
    for name, tensor in expected.items():
        error = math.inf if actual[name] is None else relative_error(actual[name], tensor)
        result.errors[name] = math.inf if math.isnan(error) else error


def run(case: Case, dtype: torch.dtype) -> Result:
    if not case.exists:
        return Result("absent")
    result = Result("ok")
    try:
        _measure(case, dtype, result)
    except Exception as error:
        return Result("crashed", result.back_end, cause=f"{type(error).__name__}: {error}")
    if wrong := {name: x for name, x in result.errors.items() if x > TOLERANCES[dtype]}:
        result.verdict = "wrong"
        result.cause = ", ".join(
            f"{'the output' if name == 'output' else f'the gradient of {name}'} is {x:.2%} off"
            for name, x in wrong.items()
        )
    return result
