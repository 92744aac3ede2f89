"""Puts a release on disk, away from the installed packages."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from . import AuditError

# Building a source archive would run its code. For reading, another machine's wheel will do.
_ANY_WHEEL = (
    "--only-binary=:all:",
    *(f"--platform=manylinux_2_28_{machine}" for machine in ("x86_64", "aarch64")),
)


def install(package: str, version: str, cache: Path, *options: str) -> Path:
    """The folder that holds this release and none of its dependencies. pip runs only once."""
    release = Version(version)
    folder = cache / package / str(release)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch, "site")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            command = [*pip, *options, f"--target={target}", f"{package}=={release}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            try:
                target.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process was faster.
                    raise
    return folder


def is_checkout(version: str) -> bool:
    return bool(version) and Path(version, "megatron/core/package_info.py").is_file()


def locate(version: str) -> Path:
    """The folder with `megatron/core` in it, for a release or the path of a checkout."""
    try:
        if is_checkout(version):
            return Path(version)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mcore-compat")
        fetch = partial(install, "megatron-core", version, cache, *_ANY_WHEEL)
        with suppress(subprocess.CalledProcessError):
            return fetch("--python-version=3.12", "-qq")
        return fetch("--python-version=3.11")  # 0.12 and 0.13 have no newer wheels.
    except InvalidVersion:
        raise AuditError(
            f"{version!r} is neither a version, such as 0.21.0, nor a Megatron-LM checkout."
        ) from None
    except subprocess.CalledProcessError:
        raise AuditError(f"pip could not fetch megatron-core {version}.") from None
    except OSError as error:
        raise AuditError(f"megatron-core {version} could not be stored: {error}") from None
