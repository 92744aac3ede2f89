"""The rows of a parquet, JSON Lines or JSON file, each with its place counted from 1."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet

from .errors import InputError, reading

MAX_ROW_BYTES = 64 * 2**20


def json_value(text: str) -> Any:
    """What the text encodes, or else the text: the datasets library stores `007` with no quotes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _decoder(kind: pyarrow.DataType) -> Callable[[Any], Any] | None:
    """What completes a value of this type, if it has JSON or maps in it: pyarrow leaves them."""
    decode: Callable[[Any], Any]
    if isinstance(kind, pyarrow.JsonType):
        decode = json_value
    elif pyarrow.types.is_map(kind):
        decode = partial(_map, _decoder(kind.item_type))
    elif pyarrow.types.is_struct(kind):
        if not (fields := {x.name: inner for x in kind if (inner := _decoder(x.type))}):
            return None
        decode = partial(_struct, fields)
    elif pyarrow.types.is_nested(kind) and (item := _decoder(kind.value_type)):
        decode = partial(_list, item)
    else:
        return None
    return lambda value: None if value is None else decode(value)


def _map(decode: Callable[[Any], Any] | None, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {name: decode(value) if decode else value for name, value in pairs}


def _struct(fields: dict[str, Callable[[Any], Any]], value: dict[str, Any]) -> dict[str, Any]:
    return value | {name: decode(value[name]) for name, decode in fields.items()}


def _list(decode: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [decode(item) for item in items]


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    with reading(path), pyarrow.parquet.ParquetFile(path) as file:
        decode = _decoder(pyarrow.struct(file.schema_arrow))
        rows = (row for part in file.iter_batches(batch_size=512) for row in part.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", decode(row) if decode else row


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
SUFFIXES = tuple(_READERS)


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: a data file must end in one of {', '.join(SUFFIXES)}.")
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
