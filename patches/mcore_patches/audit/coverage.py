"""Which patch, if any, makes a gap harmless."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from mcore_compat.versions import in_range

from ..engine import Patch
from .api import Api
from .gaps import Gap
from .syntax import within


def covering(patches: Iterable[Patch], gap: Gap, file: Path, api: Api, version: str) -> str | None:
    used, missing = api.canonical(gap.name), api.canonical(gap.missing)
    for patch in patches:
        # A probe needs a running mcore. Where there is one, the absence of the name stands for it.
        applies = patch.gate.probe is not None or in_range(version, patch.gate.releases)
        if applies and _reaches(patch, file):
            names = map(api.canonical, patch.covers)
            if any(within(used, name) and within(name, missing) for name in names):
                return patch.name
    return None


def _reaches(patch: Patch, file: Path) -> bool:
    """A patch of mcore serves all code; a patch of another library, only the module it changes."""
    if within(patch.target, "megatron"):
        return True
    target = tuple(patch.target.split("."))
    for path in file.absolute(), file.resolve():
        module = path.parent if path.name == "__init__.py" else path.with_suffix("")
        places = [module, *module.parents] if patch.submodules else [module]
        if any(place.parts[-len(target) :] == target for place in places):
            return True
    return False
