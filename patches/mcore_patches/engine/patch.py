"""What a patch is, and what is reported of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from .edits import Edits

State = Literal["pending", "applied", "skipped", "failed"]


@dataclass(frozen=True)
class Gate:
    """`releases` is where the fault was seen. It decides only if there is no `probe`.

    The probe gets the target module, and says whether that has the fault.
    """

    releases: str
    probe: Callable[[ModuleType], bool] | None = None


@dataclass(frozen=True)
class Patch:
    """`install` runs once the `target` module is imported, and changes it only through `Edits`."""

    name: str
    kind: Literal["fix", "speed-up", "option"]
    target: str
    gate: Gate
    reason: str
    install: Callable[[ModuleType, Edits], None]
    upstream: str = ""
    needs: tuple[str, ...] = ()
    """What a machine must have for the fault to show."""
    layer: str | None = None
    """The class or function that raises if a fix fails: `Name` in the target, or `module:Name`.

    It only narrows the guard. Without it, or if the name is gone, the whole module's code raises.
    """
    submodules: bool = False
    """Also install into each module below the target."""
    covers: tuple[str, ...] = ()
    """For the audit: dotted mcore names whose absence the patch makes harmless."""


@dataclass(frozen=True)
class Status:
    """A patch's state. `reason` says what it does if applied, and otherwise why it is not."""

    name: str
    state: State
    reason: str
    kind: str
    target: str
    releases: str
    needs: tuple[str, ...]
    upstream: str
