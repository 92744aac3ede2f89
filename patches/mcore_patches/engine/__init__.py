"""Applies, reports and undoes patches. It knows none of them by name."""

from .edits import Edits
from .engine import Engine, installed_engine
from .patch import Gate, Patch, Status

__all__ = ["Edits", "Engine", "Gate", "Patch", "Status", "installed_engine"]
