"""The rows of a parquet, JSON Lines or JSON file, each with its place counted from 1."""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

from .errors import InputError, reading

MAX_ROW_BYTES = 64 * 2**20


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    with reading(path), pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for part in file.iter_batches(batch_size=512) for row in part.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            with reading(origin := f"{path}, line {number}"):
                if text := line.decode("utf-8-sig").strip():
                    yield origin, json.loads(text)


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """Either form goes by either suffix: the datasets library writes JSON Lines as `.json`."""
    with reading(path):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if not file.read(4096).lstrip().startswith("["):
                return _json_lines(path)
        rows = json.loads(path.read_text(encoding="utf-8-sig"))
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


_READERS = {".parquet": _parquet, ".jsonl": _json, ".json": _json}


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: a data file must end in one of {', '.join(_READERS)}.")
    with reading(path), path.open("rb") as file:
        if not file.read(1):
            return
    for origin, row in reader(path):
        if not isinstance(row, dict):
            raise InputError(f"{origin}: a row must be a mapping of columns.")
        with reading(origin):
            size = len(pickle.dumps(row))
        if size > MAX_ROW_BYTES:
            raise InputError(f"{origin}: the row is over the limit of {MAX_ROW_BYTES >> 20} MiB.")
        yield origin, row
