"""Joins the Ray cluster at `RAY_ADDRESS`, or starts a private one for this job."""

from __future__ import annotations

import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ..errors import JobError, WorkerDied
from ..runtime import LOOPBACK
from ..signals import STOP_SIGNALS
from .environment import passed_on

logger = logging.getLogger(__name__)

_LONGEST_ROOT = 24  # Ray puts sockets below it, whose paths may have 107 bytes.
# Ray reads these when it is imported.
_BEFORE_IMPORT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it makes Linux use loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the working folder.
}


class RayEnded(JobError):
    """A process of the job's own Ray has died, and so no worker can be replaced."""


@dataclass(frozen=True)
class Cluster:
    worker_environment: dict[str, str] = field(repr=False)
    folder: Path | None = None
    """A private folder that all workers see. Only a local cluster has one."""
    worker_defaults: dict[str, str] = field(default_factory=dict)
    """Variables for the workers on those nodes that have no value of their own."""
    daemons: Mapping[str, Any] = field(default_factory=dict)
    """The processes that a local cluster cannot do without, by name."""

    def check(self) -> None:
        for name, process in self.daemons.items():
            if (code := process.poll()) is not None:
                raise RayEnded(
                    f"Ray's {name} process has ended, with exit code {code}, and the workers end "
                    "with it. If nobody killed it, the machine may have run out of memory."
                )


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
    if _address() == "local":
        with _local_ray() as cluster:
            yield cluster
    else:
        passed = passed_on(os.environ)
        with _connect(address=_address()):
            yield Cluster(passed.of_the_job, worker_defaults=passed.of_a_machine)


def _connect(**options: Any) -> Any:
    """`ray.init`, which would record the command line and take over SIGTERM."""
    import ray
    from ray._private import utils

    with ExitStack() as stack:
        if (handler := signal.getsignal(signal.SIGTERM)) not in (signal.SIG_DFL, None):
            stack.callback(_restore_sigterm, handler)
        # The reward function's arguments may be secret.
        stack.callback(setattr, utils, "get_entrypoint_name", utils.get_entrypoint_name)
        utils.get_entrypoint_name = lambda: "mcore-trainer"
        return ray.init(logging_level=logging.WARNING, **options)


def _restore_sigterm(handler: Any) -> None:
    with suppress(ValueError):  # Outside the main thread, Ray could not set one either.
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Processes started inside the block, and theirs, never get a signal to stop.

    A terminal or a scheduler signals every process of a job, and the driver needs these to save.
    Ray installs handlers of its own, so ignoring the signals would not last, as blocking does.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _private_folder() -> Iterator[Path]:
    """Removed at the end, unless a worker or Ray died: then Ray's logs are the only trace."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    fits = len(os.fsencode(Path(root).absolute())) <= _LONGEST_ROOT
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir=root if fits else "/tmp")).absolute()
    keep = False
    try:
        yield folder
    except (WorkerDied, RayEnded):
        keep = True
        logger.error("Ray's logs are in %s", folder / "ray/session_latest/logs")
        raise
    finally:
        shutil.rmtree(folder / "tmp" if keep else folder, ignore_errors=True)


@contextmanager
def _compile_cache() -> Iterator[str]:
    """torch's cache speeds up later jobs, so it stays in the temporary folder, unless empty."""
    temporary = Path(tempfile.gettempdir())
    default = temporary / f"torchinductor_uid_{os.getuid()}"
    cache = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default)
    try:
        yield str(cache)
    finally:
        if cache.parent == temporary:
            with suppress(OSError):
                cache.rmdir()


@contextmanager
def _local_ray() -> Iterator[Cluster]:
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
        (folder / "tmp").mkdir()
        inherited = {
            "HOME": str(folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "TMPDIR": str(folder / "tmp"),  # Killed workers remove nothing.
            "TORCHINDUCTOR_CACHE_DIR": stack.enter_context(_compile_cache()),
        }
        note_processes = stack.enter_context(_killing_new_processes())
        stack.callback(ray.shutdown)
        with _environment(inherited), _stop_signals_blocked():
            # Ray opens its folder to all users, so that lies inside the private one.
            _connect(address="local", include_dashboard=False, _temp_dir=str(folder / "ray"))
            # At its shutdown, Ray would send each a SIGTERM and wait for it in vain.
            node: Any = ray._private.worker._global_node
            started, node.all_processes = node.all_processes, {}
        note_processes()
        daemons = {name: started[name][0].process for name in ("gcs_server", "raylet")}
        yield Cluster(LOOPBACK | {"HOME": str(Path.home())}, folder, daemons=daemons)


@contextmanager
def _killing_new_processes() -> Iterator[Callable[[], None]]:
    """At the end, kill this process's new descendants.

    The function notes those that there are now, since one whose parent dies is no longer found.
    """
    this = psutil.Process()
    others, started = set(this.children(recursive=True)), set()

    def note() -> None:
        started.update(set(this.children(recursive=True)) - others)

    try:
        yield note
    finally:
        note()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(started), timeout=5)
