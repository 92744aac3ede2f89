"""The `mcore-patches` command."""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from mcore_compat import installed

from . import status


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mcore-patches", description="Megatron-Core patches.")
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "show the versions found and each patch's state; exit 1 if a patch failed"
    commands.add_parser("status", help=summary).add_argument("--json", action="store_true")
    summary = "run tiny packed layers against fp32 references; exit 1 if one is wrong or crashes"
    commands.add_parser("check", help=summary).add_argument(
        "--only", nargs="+", choices=["mla", "dsa", "gdn"], default=[], help="these layers"
    )
    summary = "list what your code uses and a release lacks; exit 1 if no patch covers it"
    audit = commands.add_parser("audit", help=summary)
    audit.add_argument("path", type=Path, metavar="PATH", help="a Python file or a folder")
    release = "a release, or the path of a Megatron-LM checkout"
    audit.add_argument("--mcore", required=True, metavar="VERSION", help=release)
    audit.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if args.command == "audit":
        from .audit import command

        return command.main(args.path, args.mcore, args.json)

    warnings.filterwarnings("ignore", module="megatron")
    if args.command == "check":
        from .check.command import main as check

        return check(args.only)

    with redirect_stdout(sys.stderr):  # Some releases print while they load.
        patches = status(load=True)
    if args.json:
        print(json.dumps({"versions": installed(), "patches": [*map(asdict, patches)]}, indent=2))
    else:
        for package, version in installed().items():
            print(f"{package:<20}{version or 'not installed'}")
        print()
        for patch in patches:
            print(f"{patch.name:<28}{patch.state:<9}{patch.reason}")
    return int(any(patch.state == "failed" for patch in patches))
