"""Whether a function or class takes a keyword. In doubt, it does."""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterator

import griffe

from .api import Api, Thing, decorators

_BY_KEYWORD = griffe.ParameterKind.positional_or_keyword, griffe.ParameterKind.keyword_only


def takes(api: Api, thing: Thing, keyword: str) -> bool:
    if isinstance(thing, griffe.Function):
        return any(
            x.kind is griffe.ParameterKind.var_keyword
            or (x.name == keyword and x.kind in _BY_KEYWORD)
            for x in thing.parameters
        )
    if not isinstance(thing, griffe.Class):
        return thing not in (object, ABC)
    lineage = list(_lineage(api, thing))
    classes = [x for x in lineage if isinstance(x, griffe.Class)]
    if any("metaclass" in x.keywords for x in classes) or "__init__" in api.home(thing).assigned:
        return True
    if own := api.own(thing, "__init__") or api.own(thing, "__new__"):
        return any(takes(api, x, keyword) for x in own)
    if "dataclass" in decorators(thing):
        return None in lineage or any(keyword in api.home(x).fields[x.path] for x in classes)
    return any(takes(api, base, keyword) for base in api.bases(thing))


def _lineage(api: Api, thing: Thing) -> Iterator[Thing]:
    yield thing
    if isinstance(thing, griffe.Class):
        for base in api.bases(thing):
            yield from _lineage(api, base)
