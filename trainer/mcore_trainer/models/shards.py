"""Where the tensors of one rank lie in the whole model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

import mcore_compat
from mcore_compat.collectives import from_each

from .names import gdn_section_rows

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_EXPERT = re.compile(r"(?<=\.local_experts\.)\d+")
_BY_COLUMNS = re.compile(r"\.(linear_proj|linear_fc2|out_proj)\.weight$")
_BY_ROWS = re.compile(r"\.(linear_qkv|linear_q_proj|linear_(q|kv)_up_proj|A_log|dt_bias)\b")
_GDN_SECTIONS = {"conv1d": "qkv", "in_proj_qkvz": "qkvz", "in_proj_ba": "ba"}


@dataclass(frozen=True)
class Shard:
    """A tensor of this rank, with its name and shape in the whole model."""

    name: str
    tensor: torch.Tensor
    shape: tuple[int, ...]
    dim: int = 0
    spans: tuple[tuple[int, int], ...] = ()
    """The start and length of each piece that it holds, if not all. Padding may follow them."""

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor) -> Shard:
        return cls(name, tensor, tuple(tensor.shape))

    @property
    def is_expert(self) -> bool:
        return bool(_EXPERT.search(self.name))

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a whole tensor, padded with zeros."""
        if not self.spans:
            return whole
        local = whole.new_zeros(self.tensor.shape)
        for start, piece in self._pieces(local):
            piece.copy_(whole.narrow(self.dim, start, piece.shape[self.dim]))
        return local

    def spread(self, local: torch.Tensor, elsewhere: float) -> torch.Tensor:
        """A whole tensor with `local` in this rank's place."""
        return self.rows(local, range(self.shape[0]), elsewhere) if self.spans else local

    def rows(self, local: torch.Tensor, rows: range, elsewhere: float) -> torch.Tensor:
        """Some rows of that whole tensor, in new memory."""
        if not self.spans:
            return local[rows.start : rows.stop].clone()
        chunk = local.new_full((len(rows), *self.shape[1:]), elsewhere)
        for start, piece in self._pieces(local):
            if self.dim:
                chunk.narrow(1, start, piece.shape[1]).copy_(piece[rows.start : rows.stop])
            elif (low := max(start, rows.start)) < (high := min(start + len(piece), rows.stop)):
                chunk[low - rows.start : high - rows.start] = piece[low - start : high - start]
        return chunk

    def _pieces(self, local: torch.Tensor) -> Iterable[tuple[int, torch.Tensor]]:
        """Each piece of a local tensor, after its start in the whole one."""
        ends = accumulate(length for _, length in self.spans)
        for (start, length), end in zip(self.spans, ends, strict=True):
            yield start, local.narrow(self.dim, end - length, length)


class Outline(NamedTuple):
    """The tensors of all ranks, whole and without values, and the first stage that has each."""

    tensors: dict[str, torch.Tensor]
    stages: dict[str, int]

    @classmethod
    def of(cls, shards: Iterable[Shard], dtype: torch.dtype | None = None) -> Outline:
        """All ranks of a split model must call it."""
        groups = mcore_compat.process_groups()
        rows = [(x.name, x.shape, dtype or x.tensor.dtype, groups.pp.rank()) for x in shards]
        for group in (groups.ep, groups.pp):
            rows = [row for theirs in from_each(rows, group) for row in theirs]
        tensors = {name: torch.empty(shape, dtype=x, device="meta") for name, shape, x, _ in rows}
        return cls(tensors, {name: stage for name, _, _, stage in reversed(rows)})

    def of_stage(self) -> dict[str, torch.Tensor]:
        stage = mcore_compat.process_groups().pp.rank()
        return {name: x for name, x in self.tensors.items() if self.stages[name] == stage}


def locate(model: Any, weights: Mapping[str, torch.Tensor]) -> dict[str, Shard]:
    """For a model's `named_weights`. The result has the names of the whole model."""
    groups, config = mcore_compat.process_groups(), model.config
    rank, ranks = groups.tp.rank(), groups.tp.size()
    first_expert = groups.ep.rank() * (config.num_moe_experts or 0) // groups.ep.size()
    shards = {}
    for name, tensor in weights.items():
        name = _LAYER.sub(lambda x: str(model.decoder.layers[int(x[0])].layer_number - 1), name)
        name = _EXPERT.sub(lambda x: str(first_expert + int(x[0])), name)
        if name == OUTPUT and model.share_embeddings_and_output_weights:
            name = EMBEDDING  # The last stage's copy of it.
        dim, shape = int(bool(_BY_COLUMNS.search(name))), list(tensor.shape)
        if ranks == 1 or not (sizes := _sections(name, tensor, config)):
            shards[name] = Shard.whole(name, tensor)
            continue
        shape[dim] = model.vocab_size if name in (EMBEDDING, OUTPUT) else shape[dim] * ranks
        ends = accumulate(sizes)
        starts = [(end - size) * ranks + size * rank for end, size in zip(ends, sizes, strict=True)]
        spans = [(at, min(size, shape[dim] - at)) for at, size in zip(starts, sizes, strict=True)]
        shards[name] = Shard(name, tensor, tuple(shape), dim, tuple(spans))
    return shards


def _sections(name: str, tensor: torch.Tensor, config: Any) -> list[int]:
    """The sizes, on this rank, of the sections that tensor parallelism cuts one by one."""
    module = name.split(".")[-2]
    if _BY_COLUMNS.search(name):
        return [tensor.shape[1]]
    if name in (EMBEDDING, OUTPUT) or _BY_ROWS.search(name):
        return [len(tensor)]
    if module == "linear_fc1":
        return [len(tensor) // 2] * 2
    if module.endswith("down_proj"):  # Transformer Engine keeps these whole.
        latent = config.kv_lora_rank + config.qk_pos_emb_head_dim
        return [len(tensor)] * (len(tensor) < (latent if "_kv_" in module else config.q_lora_rank))
    if module in (*_GDN_SECTIONS, "in_proj"):
        fused = "qkvzfew" if mcore_compat.gdn_variant(config) == "gdn2" else "qkvzba"
        rows, ranks = gdn_section_rows(config), config.tensor_model_parallel_size
        return [rows[letter] // ranks for letter in _GDN_SECTIONS.get(module, fused)]
    return []
