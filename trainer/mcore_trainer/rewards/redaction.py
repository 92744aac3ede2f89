"""Takes secrets out of what a reward function wrote, such as a traceback that quotes a URL."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any
from urllib.parse import quote_plus

from ..config.schema import WITHHELD

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/@]+)@")
_SHORTEST, _PIECE = 4, 12


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


class Redactor:
    """Any text among the function's arguments may be a secret, as may a variable like `API_KEY`.

    Messages cut, split and escape what they quote, so a long enough piece of one is hidden too.
    """

    def __init__(self, arguments: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        texts = [
            *texts_in(arguments),
            *(x for k, x in environment.items() if _SECRET_NAME.search(k)),
        ]
        texts += [password for text in texts for password in _URL_PASSWORD.findall(text)]
        forms = {
            form
            for text in texts
            if len(text) >= _SHORTEST
            for form in (text, repr(text)[1:-1], quote_plus(text, errors="replace"))
        }
        self._pieces = {
            x[start : start + _PIECE] for x in forms for start in range(max(len(x) - _PIECE, 0) + 1)
        }
        self._sizes = set(map(len, self._pieces))

    def __call__(self, text: str) -> str:
        hidden = {
            position
            for size in self._sizes
            for start in range(len(text) - size + 1)
            if text[start : start + size] in self._pieces
            for position in range(start, start + size)
        }
        if not hidden:
            return text
        runs = groupby(range(len(text)), hidden.__contains__)
        return "".join(WITHHELD if hide else "".join(text[x] for x in run) for hide, run in runs)
