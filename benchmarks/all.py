"""Runs every GPU benchmark, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

SCRIPTS = "standard_step", "rollouts", "updates", "mla_core", "dsa", "gdn"


def main() -> None:
    failed = []
    for name in SCRIPTS:
        print(f"\n## {name}.py\n", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
