"""Runs the version-dependent tests on each Megatron-Core release in versions.txt, or those named.

Each release is installed once, without dependencies, into a folder of its own under .cache. In
place of a version, the path of a Megatron-LM checkout will do. JUnit XML goes to .cache/junit.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from mcore_patches.audit import releases

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".cache"
REPORTS = CACHE / "junit"
MOST_AT_ONCE = 4


def install(package: str, version: str) -> Path:
    return releases.install(package, version, CACHE)


def passes(version: str) -> bool:
    checkout = releases.is_checkout(version)
    folder = Path(version).resolve() if checkout else install("megatron-core", version)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    run = partial(subprocess.run, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    ask = [sys.executable, "-c", "import mcore_compat; print(mcore_compat.mcore_version())"]
    found = run(ask, check=True).stdout.strip()
    if found != version and not checkout:
        raise SystemExit(f"Installed {version}, but {found} is what Python finds.")
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "mcore and not slow"]
    results = [
        run([*pytest, suite, f"--junit-xml={REPORTS / folder.name}-{Path(suite).name}.xml"])
        for suite in ("tests", "tests/under_verl")
    ]
    print(f"\nmegatron-core {version}", *(x.stdout for x in results), sep="\n", flush=True)
    return not any(result.returncode for result in results)


def main() -> int:
    versions = sys.argv[1:] or (ROOT / "ci/versions.txt").read_text().split()
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)) as pool:
        results = dict(zip(versions, pool.map(passes, versions), strict=True))
    for version, passed in results.items():
        print(f"{version:<20} {'passed' if passed else 'FAILED'}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
