"""Block-FP8 checkpoints: a weight is its codes times one `_scale_inv` for each block.

Models hold real values, because most updates are far below FP8's steps. A folder in full precision
keeps the source's scales in `SCALES`, and `quantize_folder` gives it the source's form again.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ..errors import InputError
from .export_config import without_absent_code
from .source import INDEX

logger = logging.getLogger(__name__)

SCALES = "fp8.scales"
SUFFIX = "_scale_inv"
CODES = torch.float8_e4m3fn
_LARGEST = torch.finfo(CODES).max
_ROUNDS_TO_LARGEST = 464.0


@dataclass
class BlockFP8:
    """The form in which a checkpoint was stored."""

    config: str
    """The text of its config.json."""
    scales: dict[str, torch.Tensor]
    """By the names of their weights."""
    dtypes: dict[str, str]
    """Of the tensors that are not quantized."""
    wide: dict[str, torch.Tensor]
    """Those of them that are in fp32, which a model in half precision rounds."""

    def __post_init__(self) -> None:
        settings = json.loads(self.config)["quantization_config"]
        self._block: Sequence[int] = settings["weight_block_size"]
        self._powers_of_two = settings.get("scale_fmt") == "ue8m0"
        self.rounded = False
        """Whether `encode` has changed a value."""

    def record(self, name: str, stored: torch.Tensor) -> None:
        """Note the form of a tensor that is not quantized."""
        self.dtypes[name] = str(stored.dtype).removeprefix("torch.")
        if stored.dtype == torch.float32:
            self.wide[name] = stored.clone()

    def decode(
        self, name: str, stored: torch.Tensor, index: int | slice, device: torch.device
    ) -> torch.Tensor:
        """The real values of a quantized tensor: all, or those of one expert in a stack."""
        scales = self.scales[name]
        blocks = [-(-n // size) for n, size in zip(stored.shape[-2:], self._block, strict=False)]
        if stored.dtype != CODES or scales.shape != (*stored.shape[:-2], *blocks):
            raise InputError(
                f"{name}{SUFFIX} of shape {tuple(scales.shape)} does not scale {self._block} "
                f"blocks of {CODES}: {name} is {stored.dtype} of shape {tuple(stored.shape)}."
            )
        codes = stored[index].to(device)
        return codes.float() * self._spread(scales[index], codes)

    def encode(self, name: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
        """A block keeps its scale while it fits, so unchanged weights keep their bytes."""
        if (wide := self.wide.get(name)) is not None:
            return {name: wide.where(wide.to(values.dtype) == values, values)}
        if name not in self.scales:
            return {name: values.to(getattr(torch, self.dtypes[name]))}
        old = self.scales[name]
        codes, scales = torch.empty_like(values, dtype=CODES), torch.empty_like(old)
        for index in range(len(values)) if values.dim() == 3 else [slice(None)]:  # By experts.
            codes[index], scales[index] = self._quantize(values[index], old[index])
        return {name: codes, name + SUFFIX: scales}

    def _quantize(self, values: torch.Tensor, old: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dtype, values = values.dtype, values.float()
        peaks = F.max_pool2d(values.abs()[None], tuple(self._block), ceil_mode=True)[0]
        new = peaks / _LARGEST
        if self._powers_of_two:
            new = new.log2().ceil().exp2()
        scales = old.float().where(peaks <= old.float() * _ROUNDS_TO_LARGEST, new).to(old.dtype)
        spread = self._spread(scales, values)
        codes = (values / spread.where(spread > 0, 1.0)).clamp(-_LARGEST, _LARGEST).to(CODES)
        self.rounded |= not (codes.float() * spread).to(dtype).equal(values.to(dtype))
        return codes, scales

    def _spread(self, scales: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        rows, columns = (torch.arange(n, device=like.device) for n in like.shape[-2:])
        scales = scales.to(like.device).float()
        return scales[..., rows // self._block[0], :][..., columns // self._block[1]]

    def save(self, folder: Path) -> None:
        metadata = {"config": self.config, "dtypes": json.dumps(self.dtypes)}
        tensors = {name + SUFFIX: scales for name, scales in self.scales.items()}
        save_file(tensors | self.wide, folder / SCALES, metadata)


def quantize_folder(folder: Path) -> None:
    """Rewrite a saved model in its source's FP8 form, if that had one. Not atomic."""
    if not (folder / SCALES).exists():
        return
    with safe_open(folder / SCALES, framework="pt") as file:
        metadata = file.metadata()
    wide = load_file(folder / SCALES)
    scales = {x.removesuffix(SUFFIX): wide.pop(x) for x in list(wide) if x.endswith(SUFFIX)}
    form = BlockFP8(metadata["config"], scales, json.loads(metadata["dtypes"]), wide)
    homes: dict[str, str] = {}
    size = 0
    for shard in sorted(folder.glob("model*.safetensors")):
        tensors = {k: v for x in load_file(shard).items() for k, v in form.encode(*x).items()}
        mode = shard.stat().st_mode
        shard.unlink()  # Tensors that kept their dtype are still mapped from it.
        save_file(tensors, shard, metadata={"format": "pt"})
        shard.chmod(mode)
        homes |= dict.fromkeys(tensors, shard.name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if (folder / INDEX).exists():
        index = {"metadata": {"total_size": size}, "weight_map": homes}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    config = without_absent_code(json.loads(form.config), [path.name for path in folder.iterdir()])
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / SCALES).unlink()
    if form.rounded:
        logger.warning(
            "The trained weights were rounded to FP8, which drops small updates. An export in full "
            "precision, the default, keeps them."
        )
