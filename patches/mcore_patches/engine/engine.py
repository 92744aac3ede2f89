"""Decides when each patch applies, and keeps its state."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .edits import Edits
from .guard import block, guarded_place
from .import_hook import ImportHook
from .patch import Patch, State, Status

SKIP_VARIABLE = "MCORE_PATCHES_SKIP"
_MCORE = "megatron.core"
_GUARD = "guard in "


def installed_engine() -> Any:
    """The engine of an earlier import of this package, if `sys.modules` has since lost that."""
    hooks = (getattr(finder, "mcore_patches_watcher", None) for finder in sys.meta_path)
    return next(filter(None, hooks), None)


def _covers(patch: Patch, module_name: str) -> bool:
    below = patch.submodules and module_name.startswith(f"{patch.target}.")
    return below or module_name == patch.target


def _is_ready(module: object) -> bool:
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)


def _load(target: str) -> tuple[State, str] | None:
    """Import a target. If that fails, say what it means for the target's patches."""
    if target.startswith("verl.") and find_spec("verl"):
        return None  # It would import Ray, which reads its settings at that moment.
    try:
        import_module(target)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name
        if missing and f"{target}.".startswith(f"{missing}."):
            return "skipped", f"{missing} is not installed"
        return "failed", f"{target} fails to import: {error!r}"
    return None


def _complaint(patch: Patch, error: Exception) -> str:
    return (
        f"The patch {patch.name} could not be applied ({error!r}). It is needed because: "
        f"{patch.reason} To go on without it, set {SKIP_VARIABLE}={patch.name}."
    )


class Engine:
    """Owns a list of patches and the one import hook that applies them."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = {patch.name: patch for patch in patches}
        self._targets: tuple[str, ...] = ()
        self._required: set[str] = set()
        self._outcomes: dict[str, tuple[State, str]] = {}
        self._ledgers: dict[tuple[str, str], Edits] = {}  # By patch and module, oldest first.
        self._failures: dict[str, tuple[str, str, Exception]] = {}  # What each blocks, and why.
        self._hook = ImportHook(self)
        self._lock = threading.RLock()
        self._version_checked = False

    @property
    def _active(self) -> bool:
        return self._hook in sys.meta_path

    def require(self, patches: Iterable[Patch]) -> None:
        """Add patches that the skip list cannot leave out, and apply everything."""
        for patch in patches:
            self._patches.setdefault(patch.name, patch)
            self._required.add(patch.name)
        self.apply()

    def apply(self) -> None:
        self._targets = tuple({patch.target for patch in self._patches.values()})
        if not self._active:
            self._forget(self._skip_list(), f"in {SKIP_VARIABLE}")
            sys.meta_path.insert(0, self._hook)
        for name, module in list(sys.modules.items()):
            if self.watches(name) and _is_ready(module):
                self._patch(name)

    def undo(self) -> None:
        """Undoes all that it can before it raises for a name that other code has replaced."""
        with self._lock:
            if self._active:
                sys.meta_path.remove(self._hook)
            refusals = []
            for key in reversed(list(self._ledgers)):
                try:
                    self._ledgers[key].revert()
                    del self._ledgers[key]
                except RuntimeError as refusal:
                    refusals.append(refusal)
            self._failures.clear()
            self._forget(self._patches, "undone")
        if refusals:
            raise refusals[0]

    def status(self, *, load: bool = False) -> list[Status]:
        if self._active:
            self.apply()  # For targets that were half imported when the hook went in.
        pending = [x.target for x in self._patches.values() if x.name not in self._outcomes]
        unloaded = {target: _load(target) for target in dict.fromkeys(pending) if load}
        return [self._report(x, unloaded.get(x.target)) for x in self._patches.values()]

    def _forget(self, skipped: Iterable[str], reason: str) -> None:
        """Start the states anew. A patch that could not be undone keeps its own."""
        in_place = {name: self._outcomes[name] for name, _ in self._ledgers}
        self._outcomes = dict.fromkeys(skipped, ("skipped", reason))
        self._outcomes.update(in_place)

    def watches(self, module_name: str) -> bool:
        near = module_name.startswith(self._targets)  # Every import in the process asks.
        covered = near and any(_covers(p, module_name) for p in self._patches.values())
        blocked = any(module_name == x for x, _, _ in list(self._failures.values()))
        return covered or blocked or module_name == _MCORE

    def loaded(self, module_name: str) -> None:
        """The module's code has just run, maybe for the second time."""
        for key in [key for key in self._ledgers if key[1].removeprefix(_GUARD) == module_name]:
            edits = self._ledgers.pop(key)
            edits.reloaded = True
            self._ledgers[key[0], f"{module_name}, before reload {id(edits)}"] = edits
        if self._active:
            self._patch(module_name)

    def _skip_list(self) -> set[str]:
        names = set(os.environ.get(SKIP_VARIABLE, "").replace(",", " ").split())
        optional = self._patches.keys() - self._required
        if unknown := names - optional - {"all"}:
            warnings.warn(
                f"{SKIP_VARIABLE} names no patch: {sorted(unknown)}. Known: {sorted(optional)}.",
                stacklevel=2,
            )
        return optional if "all" in names else names & optional

    def _patch(self, module_name: str) -> None:
        if module_name == _MCORE:
            self._check_version()
        for patch in list(self._patches.values()):
            if not _covers(patch, module_name):
                continue
            # Patches may import, so they run outside the lock, which only hands out the work.
            with self._lock:
                state, _ = self._outcomes.get(patch.name, ("pending", ""))
                if state == "skipped" or (patch.name, module_name) in self._ledgers:
                    continue
                edits = self._ledgers[patch.name, module_name] = Edits()
            outcome = self._install(patch, sys.modules[module_name], edits)
            if state != "failed":
                self._outcomes[patch.name] = outcome
        self._guard(module_name)  # Last, so that no wrapper lies around a guard and bypasses it.

    def _install(self, patch: Patch, module: ModuleType, edits: Edits) -> tuple[State, str]:
        from mcore_compat.versions import mcore_in

        try:
            if patch.gate.probe is None:
                if not mcore_in(patch.gate.releases):
                    return "skipped", f"only for megatron-core {patch.gate.releases}"
            elif not patch.gate.probe(module):
                return "skipped", "this installation does not have the fault"
            patch.install(module, edits)
        except Exception as error:
            edits.revert()
            if patch.kind == "fix":
                self._failures[patch.name] = *guarded_place(patch), error
            else:  # The stock code is right, if slower.
                warnings.warn(_complaint(patch, error), stacklevel=2)
            return "failed", repr(error)
        return "applied", patch.reason

    def _guard(self, just_run: str) -> None:
        """A job that never reaches a failed fix's code goes on; one that does must stop."""
        for patch_name, (module_name, name, error) in list(self._failures.items()):
            key, module = (patch_name, _GUARD + module_name), sys.modules.get(module_name)
            with self._lock:
                if key in self._ledgers or not (module_name == just_run or _is_ready(module)):
                    continue
                edits = self._ledgers[key] = Edits()
            message = _complaint(self._patches[patch_name], error)
            block(sys.modules[module_name], name, edits, message, error)

    def _check_version(self) -> None:
        from mcore_compat.versions import TESTED, mcore_in, mcore_version

        if not self._version_checked and not mcore_in(TESTED):
            warnings.warn(
                f"megatron-core {mcore_version()} is untested (tested: {TESTED}). "
                "Patches apply where their probes find the fault.",
                stacklevel=2,
            )
        self._version_checked = True

    def _report(self, patch: Patch, unloaded: tuple[State, str] | None) -> Status:
        waiting: tuple[State, str] = "pending", f"waits for the import of {patch.target}"
        state, reason = self._outcomes.get(patch.name, unloaded or waiting)
        edits = self._ledgers.get((patch.name, patch.target))
        if edits and (bypassing := edits.bypassing_subclasses()):
            reason += f" Not covered, as they override it: {', '.join(bypassing)}."
        about = patch.kind, patch.target, patch.gate.releases, patch.needs, patch.upstream
        return Status(patch.name, state, reason, *about)
