"""Audits a file or a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mcore_compat.versions import version_at

from ..engine import Patch
from . import AuditError
from .api import Api
from .conditions import Conditions
from .coverage import covering
from .gaps import Gap, Walker
from .releases import locate
from .report import Finding, Report, Unread
from .syntax import UNREADABLE, parse, within


def audit(path: Path, mcore: str, patches: Sequence[Patch]) -> Report:
    unread: dict[Path, Exception] = {}
    files = sorted(_python_files(path, unread))
    if not files:
        raise AuditError(f"{path} has no Python files." if path.exists() else f"{path} not found.")
    folder = locate(mcore)
    try:
        version = version_at(folder / "megatron/core")
    except (OSError, KeyError, ValueError) as error:
        raise AuditError(f"The version in {folder} cannot be read: {error!r}") from None
    api = Api(folder)
    conditions = Conditions(api, version)

    walkers: dict[Path, Walker] = {}
    for file in files:
        try:
            tree = parse(file)
            if b"megatron" in file.read_bytes():
                walkers[file] = Walker(api, conditions, tree)
        except UNREADABLE as error:
            unread[file] = error
    read = sum(file not in unread for file in files)

    supplied = {name for walker in walkers.values() for name in walker.supplied}
    replaced = {name for walker in walkers.values() for name in walker.replaced}
    findings: set[Finding] = set()
    guarded: set[Finding] = set()
    for file, walker in walkers.items():
        for gap in walker.gaps:
            patch = covering(patches, gap, file, api, version)
            finding = Finding(str(file), gap.line, gap.kind, gap.name, gap.missing, patch)
            harmless = gap.guarded or _is_mended(gap, api, supplied, replaced)
            (guarded if harmless else findings).add(finding)
    problems = [Unread(str(file), str(why)) for file, why in (unread | api.unreadable).items()]
    return Report(version, read, sorted(findings), sorted(guarded), problems)


def _is_mended(gap: Gap, api: Api, supplied: set[str], replaced: set[str]) -> bool:
    """Whether the audited code adds the name to mcore itself, or replaces what it calls."""
    if gap.kind == "keyword":
        called = gap.name.rpartition(".")[0]
        return any(api.canonical(x) in replaced for x in (called, f"{called}.__init__"))
    used, missing = api.canonical(gap.name), api.canonical(gap.missing)
    return any(within(used, name) and within(name, missing) for name in supplied)


def _python_files(path: Path, unread: dict[Path, Exception]) -> Iterator[Path]:
    """Hidden folders and virtual environments below the path are left out."""

    def note(error: OSError) -> None:
        unread[Path(error.filename)] = error

    if path.is_file():
        yield path
        return
    for folder, folders, names in os.walk(path, onerror=note):
        folders[:] = [
            x
            for x in folders
            if x[0] != "." and not os.access(Path(folder, x, "pyvenv.cfg"), os.F_OK)
        ]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))
