"""The file of one JSON row a step. People edit it, and crashes and full disks tear it."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .disk import flush
from .generations import json_line
from .metrics import Metrics

logger = logging.getLogger(__name__)

STEP = "training/global_step"


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.is_file() else []


def _rows_in(line: bytes) -> Iterator[dict[str, Any]]:
    """A whole row counts wherever it starts: after a torn one, NULs or a byte-order mark."""
    text, decoder = line.decode(errors="replace"), json.JSONDecoder()
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError, RecursionError):
            row, _ = decoder.raw_decode(text, brace.start())
            if isinstance(row.get(STEP), (int, float)):
                yield row


def last_step(path: Path) -> int:
    with suppress(OSError):
        return int(max((row[STEP] for line in _lines(path) for row in _rows_in(line)), default=0))
    return 0


def _cut(path: Path, last: int) -> None:
    """Leaves the rows up to step `last`, one on each line. Lines with no row are moved aside."""
    lines, damaged, previous = _lines(path), [], -1
    kept = []
    for line in lines:
        rows = list(_rows_in(line))
        if not line.endswith(b"\n"):  # Only the next row can have lost just its newline.
            rows = [row for row in rows if row[STEP] > previous]
        if rows:
            previous = rows[-1][STEP]
            kept += [json_line(row) for row in rows if row[STEP] <= last]
        elif line.strip():
            damaged.append(line.rstrip() + b"\n")
    if damaged:
        with (aside := path.with_suffix(".damaged.txt")).open("ab") as file:
            file.writelines(damaged)
        logger.warning("Moved %d damaged line(s) of %s to %s.", len(damaged), path, aside.name)
    if kept != lines:
        target = path.resolve()
        (new := target.with_name(f".{target.name}")).write_bytes(b"".join(kept))
        flush(new)
        new.replace(target)


class Appender:
    """Goes on after step `resumed_at`. What a full disk refuses is written once there is room."""

    def __init__(self, path: Path, resumed_at: int | None) -> None:
        self._path, self._pending = path, bytearray()
        self._cut_at: int | None = -1 if resumed_at is None else resumed_at
        with suppress(OSError):  # The first row tries again, and raises.
            self.flush()

    def append(self, metrics: Metrics) -> None:
        self._pending += json_line(metrics)
        self.flush()

    def flush(self) -> None:
        if self._cut_at is not None:
            _cut(self._path, self._cut_at)
            self._cut_at = None
        # It is opened each time, because an editor that saves it puts a new file in its place.
        with self._path.open("ab", buffering=0) as file:
            while self._pending:
                del self._pending[: file.write(self._pending)]
