"""What is installed. Only `has_te` imports any of it."""

from __future__ import annotations

import re
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path

from packaging.specifiers import SpecifierSet

TESTED = ">=0.12,<0.22"

_DISTRIBUTIONS = (
    "mcore-compat",
    "torch",
    "triton",
    "transformer-engine",
    "flash-attn",
    "fla-core",
    "transformers",
    "ray",
)


@cache
def mcore_version() -> str | None:
    """The version of the Megatron-Core that `import megatron.core` finds, or None.

    It is read from that package's own file: a checkout on `PYTHONPATH` has no distribution
    metadata, or hides an installed release that has. A fork that declares none is "unknown".
    """
    spec = util.find_spec("megatron") and util.find_spec("megatron.core")
    if spec is None or spec.origin is None:
        return None
    try:
        return version_at(Path(spec.origin).parent)
    except (OSError, KeyError, ValueError):
        return "unknown"


def version_at(package: Path) -> str:
    """The version that a `megatron/core` folder declares."""
    source = (package / "package_info.py").read_text(encoding="utf-8")
    parts = dict(re.findall(r"^([A-Z_]+) = ['\"]?([\w.]*)", source, flags=re.MULTILINE))
    return "{MAJOR}.{MINOR}.{PATCH}".format_map(parts) + parts.get("PRE_RELEASE", "")


def in_range(version: str, releases: str) -> bool:
    """Whether `version` is in a range such as ">=0.13,<0.17".

    Only its first numbers count, so a pre-release, or a fork's "0.16.1.rocm", is that release.
    """
    numbers = re.search(r"\d+(\.\d+)*", version)
    return numbers is not None and numbers[0] in SpecifierSet(releases)


def mcore_in(releases: str) -> bool:
    """Whether Megatron-Core is installed and in the range. Prefer a probe: branches misreport."""
    version = mcore_version()
    return version is not None and in_range(version, releases)


def _distribution_version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def installed() -> dict[str, str | None]:
    """The version of each package that decides how a job behaves; None where it is absent."""
    others = {name: _distribution_version(name) for name in _DISTRIBUTIONS}
    return {"megatron-core": mcore_version(), **others}


def has_te() -> bool:
    """Whether Transformer Engine can be imported."""
    try:
        import_module("torch")  # Transformer Engine takes its CUDA libraries from torch.
        import_module("transformer_engine.pytorch")
    except ImportError:
        return False
    return True
