"""What the user gave: a YAML file with the overrides applied to it, as Hydra applies them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from ..disk import absolute
from ..errors import InputError, reading
from .foreign import has_no_effect
from .keys import FIELDS, MAX_DEPTH, is_section, leaves, settings
from .overrides import read_override
from .yaml_text import read_yaml


class Given:
    def __init__(self, path: str | Path | None, overrides: Sequence[str]) -> None:
        self._tree = OmegaConf.create()
        self._places: dict[str, str] = {}
        if path:
            self._read(path)
        for number, line in enumerate(overrides, 1):
            change = read_override(line, number)
            for key, value in settings(change.key, change.value):
                self._places[key] = ""
                (self._delete if change.deletes else self._set)(key, value)

    def tree(self) -> Any:
        """The settings as mappings and lists, with their interpolations still as text."""
        return OmegaConf.to_container(self._tree)

    def place(self, key: str) -> str:
        """What a message about the key starts with: its file and line, if it has them."""
        while key and key not in self._places:
            key = key.rpartition(".")[0]
        return self._places.get(key, "")

    def _read(self, path: str | Path) -> None:
        with reading("the config file"):
            text = absolute(path).read_bytes()
        tree, lines = read_yaml(text, str(path))
        if not isinstance(tree, dict | None):
            raise InputError(f"{path} must hold a mapping of config keys.")
        self._places = {key: f"{path}, line {line}: " for key, line in lines.items()}
        for key, value in settings("", tree or {}):
            if value is not None or not is_section(key):
                self._set(key, value)

    def _set(self, key: str, value: Any) -> None:
        start = self.place(key) + key
        if any(key.count(".") + len(path) >= MAX_DEPTH for path, _ in leaves(value)):
            raise InputError(f"{start} is nested more than {MAX_DEPTH} deep.")
        try:
            self._start_list(key)
            OmegaConf.update(self._tree, key, value, merge=True)
        except GrammarParseError:
            raise InputError(
                f"{start}: an interpolation is malformed. For a plain ${{, write \\${{."
            ) from None
        except (OmegaConfBaseException, ValueError, TypeError, IndexError):
            raise InputError(
                f"{start}: the value is of a kind that a config cannot hold, or does not fit "
                "what was set there before."
            ) from None

    def _start_list(self, key: str) -> None:
        """An override of one item, such as `betas.1`, needs the others from the default."""
        whole = key.rpartition(".")[0]
        default = FIELDS[whole].default if whole in FIELDS else None
        if isinstance(default, list | tuple) and OmegaConf.select(self._tree, whole) is None:
            OmegaConf.update(self._tree, whole, list(default))

    def _delete(self, key: str, expected: Any) -> None:
        """A deleted key has its default again."""
        section, _, name = key.rpartition(".")
        parent = OmegaConf.select(self._tree, section, throw_on_resolution_failure=False)
        held: Any = OmegaConf.to_container(parent) if OmegaConf.is_dict(parent) else {}
        if name not in held and not (key in FIELDS or is_section(key) or has_no_effect(key)):
            raise InputError(f"~{key}: there is no such config key to delete.")
        default = FIELDS[key].default if key in FIELDS else expected
        if expected not in (None, held.get(name, default)):
            raise InputError(f"~{key}: the key has another value than the one to delete.")
        if name in held:
            del parent[name]
