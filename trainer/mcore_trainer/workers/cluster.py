"""Joins the Ray cluster at `RAY_ADDRESS`, or starts a private one for this job."""

from __future__ import annotations

import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..errors import WorkerDied
from ..runtime import LOOPBACK

logger = logging.getLogger(__name__)

_LONGEST_ROOT = 24  # Ray puts sockets below it, whose paths may have 107 bytes.
# Ray reads these when it is imported. Despite its name, the second makes it use loopback on Linux.
_BEFORE_IMPORT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Cluster:
    worker_environment: dict[str, str]
    folder: Path | None = None
    """A private folder that all workers see. Only a local cluster has one."""


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"


def may_import_ray() -> AbstractContextManager[None]:
    """For running other people's code before `ray_cluster`: anything from verl imports Ray."""
    return _environment(_BEFORE_IMPORT if _address() == "local" else {})


@contextmanager
def ray_cluster() -> Iterator[Cluster]:
    """Ray is connected inside the block. Import it only there."""
    passed_on = {x: os.environ[x] for x in ["MCORE_PATCHES_SKIP"] if x in os.environ}
    if _address() == "local":
        with _local_ray() as folder:
            yield Cluster(passed_on | LOOPBACK | {"HOME": str(Path.home())}, folder)
    else:
        import ray

        with ray.init(address=_address(), logging_level=logging.WARNING):
            yield Cluster(passed_on)


@contextmanager
def _private_folder() -> Iterator[Path]:
    """Removed at the end, unless a worker died: then Ray's logs are the only trace."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    fits = len(os.fsencode(Path(root).absolute())) <= _LONGEST_ROOT
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir=root if fits else "/tmp")).absolute()
    try:
        yield folder
    finally:
        if isinstance(sys.exc_info()[1], WorkerDied):
            logger.error("Ray's logs are in %s", folder / "session_latest/logs")
        else:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _local_ray() -> Iterator[Path]:
    """A Ray that listens on and talks to loopback only, and admits only this job's processes."""
    with ExitStack() as stack:
        folder = stack.enter_context(_private_folder())
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        stack.enter_context(_environment(_BEFORE_IMPORT | token))
        if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise RuntimeError(
                "Ray is already imported, and would listen on the outward address. "
                f"Set {_BEFORE_IMPORT} in the environment first, or set RAY_ADDRESS."
            )
        import ray

        # Unless it finds this file in HOME, Ray asks cloud metadata addresses where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        others = set(psutil.Process().children(recursive=True))
        stack.callback(_stop_ray, others)
        with _environment({"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.WARNING,
                _temp_dir=str(folder),
            )
        yield folder


def _stop_ray(others: set[psutil.Process]) -> None:
    """Ray's shutdown returns while its workers and agents may still be alive."""
    import ray

    started = set(psutil.Process().children(recursive=True)) - others
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(started), timeout=5)
