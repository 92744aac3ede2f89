"""Resolves `${...}` with OmegaConf, and tells which values came from the environment."""

from __future__ import annotations

import re
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedInterpolationType

from .foreign import OLDER_NAMES
from .keys import FIELDS, dotted, is_public, leaves
from .recording import WITHHELD, Path, escaped
from .schema import CRITIC_FOLLOWS_ACTOR

MAX_CHARACTERS = 2**16
_A = "actor_rollout_ref"
_UNRESOLVED = "${unresolved:}"  # There is no such resolver, so whatever refers to this raises.
_READS_ENVIRONMENT = re.compile(r"(?<!\\)(\\\\)*\$\{\s*oc\.env")
_FOLLOWERS = {
    **{older: f"${{{current}}}" for older, current in OLDER_NAMES.items()},
    **{f"critic.{name}": f"${{{_A}.actor.{name}}}" for name in CRITIC_FOLLOWS_ACTOR},
    "critic.model.path": f"${{{_A}.model.path}}",
    f"{_A}.ref.megatron.param_offload": f"${{{_A}.actor.megatron.param_offload}}",
    f"{_A}.rollout.prompt_length": "${data.max_prompt_length}",
    f"{_A}.rollout.response_length": "${data.max_response_length}",
    "trainer.default_local_dir": "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
}
_CHOSEN_BY_THE_MACHINE = (
    f"{_A}.actor.megatron.dtype",
    "reward.num_workers",
    "trainer.device",
    "trainer.n_gpus_per_node",
)


class Resolved(NamedTuple):
    tree: dict[str, Any]
    from_environment: dict[Path, str]
    """The interpolation of each value that depends on an environment variable."""
    problems: dict[Path, str]
    """Why each interpolation that is left in the tree has no value."""


def _with_defaults(given: Any) -> DictConfig:
    """What an interpolation can refer to."""
    defaults = {key: WITHHELD if x.is_required() else x.default for key, x in FIELDS.items()}
    defaults |= _FOLLOWERS | dict.fromkeys(_CHOSEN_BY_THE_MACHINE, WITHHELD)
    scope = OmegaConf.create()
    for key, value in defaults.items():
        OmegaConf.update(scope, key, value)
    _overlay(scope, given, defaults=OmegaConf.to_container(scope))
    return scope


def _overlay(scope: Any, given: dict[str, Any], defaults: Any) -> None:
    for name, value in given.items():
        default = defaults.get(name)
        if isinstance(value, dict) and isinstance(default, dict):
            _overlay(scope[name], value, default)
        elif value is not None or not (isinstance(default, dict) or "${" in str(default)):
            scope[name] = value


def _put(tree: Any, path: Path, value: Any) -> None:
    reduce(getitem, path[:-1], tree)[path[-1]] = value


def _evaluate(scope: DictConfig, path: Path, text: str) -> Any:
    _put(scope, path, text)
    try:
        value = reduce(getitem, path, scope)
        if OmegaConf.is_config(value):
            return OmegaConf.to_container(value, resolve=True)
        return value
    finally:
        _put(scope, path, _UNRESOLVED)


def _reason(path: Path, error: Exception) -> str:
    """OmegaConf's messages quote parts of the value, which may be a secret."""
    message = str(error).partition("\n")[0]
    if variable := re.search(r"Environment variable '\w+' not found", message):
        return variable[0]
    if isinstance(error, UnsupportedInterpolationType) and message.endswith(" unresolved"):
        return "its interpolation leads in a circle, or to another that has no value"
    return message if is_public(dotted(path)) else "its interpolation has no value"


def resolve(tree: dict[str, Any]) -> Resolved:
    """Each interpolation is evaluated once, after those that it refers to.

    So no chain of them takes exponential time. Those that read the environment are held back at
    first, and whatever has to wait for them depends on it too.
    """
    pending = {path: x for path, x in leaves(tree) if isinstance(x, str) and "${" in x}
    resolved = Resolved(tree, {}, {})
    if not pending:
        return resolved
    setup_globals()  # It registers Hydra's resolvers, such as `now`.
    scope = _with_defaults(tree)
    for path in pending:
        _put(scope, path, _UNRESOLVED)
    for reads_environment in (False, True):
        before = None
        while before != len(pending):
            before = len(pending)
            for path, text in list(pending.items()):
                if not reads_environment and _READS_ENVIRONMENT.search(text):
                    continue
                try:
                    value = _evaluate(scope, path, text)
                except (OmegaConfBaseException, RecursionError) as error:
                    resolved.problems[path] = _reason(path, error)
                    continue
                if len(str(value)) > MAX_CHARACTERS + len(text):
                    resolved.problems[path] = f"it expands to over {MAX_CHARACTERS} characters"
                    continue
                _put(scope, path, escaped(value))
                _put(tree, path, value)
                del pending[path]
                resolved.problems.pop(path, None)
                if reads_environment:
                    resolved.from_environment[path] = text
    return resolved
