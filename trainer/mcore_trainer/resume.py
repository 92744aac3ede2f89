"""Which checkpoint a job starts from, and whether that belongs to the job and is whole."""

from __future__ import annotations

import logging
from pathlib import Path

from . import checksums
from .checkpoint import Checkpoint, DamagedFile
from .config import Config
from .config.schema import Trainer
from .disk import absolute
from .errors import InputError
from .run_folder import LATEST, RunFolder, find_checkpoint

logger = logging.getLogger(__name__)

MODEL_KEYS = {"actor": "actor_rollout_ref.model.path", "critic": "critic.model.path"}
WEIGHTS_ONLY = (
    "To go on from the weights with a new optimizer, set trainer.resume_weights_only=true."
)


def choose_start(trainer: Trainer, folder: RunFolder) -> tuple[Checkpoint | None, dict[str, str]]:
    """The checkpoint, if any, and the `Progress.origin` of those that the job will save."""
    if trainer.resume_from_path is None:
        newest = folder.newest() if trainer.resume_mode == "auto" else None
        return newest, newest.progress.origin if newest else {}
    if trainer.resume_mode == "disable":
        raise InputError(
            "trainer.resume_from_path is set, but trainer.resume_mode is disable. Set "
            "trainer.resume_mode=resume_path, or trainer.resume_from_path=null to start afresh."
        )
    path = absolute(trainer.resume_from_path).resolve()
    own = folder.newest() if trainer.resume_mode == "auto" else _own_newest(folder, path)
    if own and _descends(own, path):
        logger.warning(
            "%s has gone on from trainer.resume_from_path already. To start from there again, "
            "choose another trainer.default_local_dir.",
            folder.path,
        )
        return own, own.progress.origin
    given = find_checkpoint(path)
    if own and own.checksum != given.checksum and trainer.resume_mode == "auto":
        raise InputError(
            f"The run could resume from {own.path} or from trainer.resume_from_path. Set "
            "trainer.resume_from_path=null for the first, or trainer.resume_mode=resume_path."
        )
    return given, {"path": str(path), "checksum": given.checksum}


def _own_newest(folder: RunFolder, path: Path) -> Checkpoint | None:
    """Damage does not keep the user from going back, unless that would undo progress from there."""
    try:
        return folder.newest()
    except InputError:
        if any(_descends(checkpoint, path) for checkpoint in folder.readable()):
            raise
        return None


def _descends(checkpoint: Checkpoint, path: Path) -> bool:
    """The origin may have been moved or deleted since; another run's folder may have gone on."""
    origin = checkpoint.progress.origin
    try:
        return origin.get("checksum") == Checkpoint(path).checksum
    except InputError:
        return origin.get("path") == str(path)


def model_paths(config: Config) -> dict[str, str]:
    actor = config.actor_rollout_ref.model.path
    return {"actor": actor} | (
        {"critic": config.critic.model.path or actor} if config.has_critic else {}
    )


def base_models(config: Config, map_: checksums.Map) -> dict[str, str]:
    """The job's `Progress.base_models`."""
    paths = model_paths(config)
    found = {path: checksums.of_weights(path, map_) for path in sorted(set(paths.values()))}
    return {role: found[path] for role, path in paths.items()}


def check_base_models(
    checkpoint: Checkpoint, config: Config, bases: dict[str, str], map_: checksums.Map
) -> None:
    settings = checkpoint.progress.settings
    for role, path in model_paths(config).items():
        former = settings.get(MODEL_KEYS[role]) or settings.get(MODEL_KEYS["actor"])
        recorded = checkpoint.progress.base_models.get(role)
        if checkpoint.format == 2 and former != path:
            recorded = _unrecorded_base(checkpoint, str(former), path, map_)
        if recorded not in (None, bases[role]):
            raise InputError(
                f"{MODEL_KEYS[role]}: {path} does not hold the weights that {checkpoint.path} "
                f"began with, which were those of {former}. Give that model, or start a new run "
                "in another trainer.default_local_dir."
            )


def _unrecorded_base(
    checkpoint: Checkpoint, former: str, path: str, map_: checksums.Map
) -> str | None:
    """Format 2 only names its base model, so that is compared if it can still be had."""
    try:
        return checksums.of_weights(former, map_)
    except InputError:
        logger.warning(
            "%s began with %s, which is gone. %s is taken to be the same model.",
            *(checkpoint.path, former, path),
        )
        return None


def check_files(
    checkpoint: Checkpoint, config: Config, map_: checksums.Map, *, weights_only: bool
) -> None:
    """Refuse any damage. The user may have deleted a file that a resume does not read."""
    names = []
    for role in model_paths(config):
        for name in checkpoint.files(role):
            part = Path(name).parts[1]
            is_unused = part == "model" and not (checkpoint.path / name).exists()
            if not is_unused and not (part == "optimizer" and weights_only):
                names.append(name)
    try:
        checkpoint.verify(names, map_)
    except DamagedFile as error:
        earlier = f"To go on from an earlier checkpoint, write its step into the run's {LATEST}."
        way_out = WEIGHTS_ONLY if "optimizer" in Path(error.name).parts else earlier
        raise InputError(f"Cannot resume. {error} {way_out}") from error
