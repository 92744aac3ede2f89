"""Runs the version-dependent tests on each Megatron-Core release in versions.txt, or those named.

Each release is installed once, without dependencies, into a folder of its own under .cache. In
place of a version, the path of a Megatron-LM checkout will do.
"""

import os
import subprocess
import sys
from pathlib import Path

from mcore_patches.audit import releases

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".cache"


def install(package: str, version: str) -> Path:
    return releases.install(package, version, CACHE)


def passes(version: str) -> bool:
    checkout = releases.is_checkout(version)
    folder = Path(version).resolve() if checkout else install("megatron-core", version)
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    ask = [sys.executable, "-c", "import mcore_compat; print(mcore_compat.mcore_version())"]
    found = subprocess.check_output(ask, env=environment, text=True).strip()
    print(f"\nmegatron-core {found}", flush=True)
    if found != version and not checkout:
        raise SystemExit(f"Installed {version}, but {found} is what Python finds.")
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "mcore and not slow"]
    return subprocess.run(pytest, cwd=ROOT, env=environment).returncode == 0


def main() -> int:
    versions = sys.argv[1:] or (ROOT / "ci/versions.txt").read_text().split()
    results = {version: passes(version) for version in versions}
    for version, passed in results.items():
        print(f"{version:<9} {'passed' if passed else 'FAILED'}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
