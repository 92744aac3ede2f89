"""`mcore-patches audit`. Only this command needs griffe."""

from __future__ import annotations

import sys
from importlib import util
from pathlib import Path

from ..fixes import PATCHES
from . import AuditError


def main(path: Path, mcore: str, as_json: bool) -> int:
    try:
        if not util.find_spec("griffe"):
            raise AuditError("It needs griffe: install the extra `mcore-compat[audit]`.")
        from .run import audit

        report = audit(path, mcore, PATCHES)
    except (AuditError, OSError) as error:
        print(f"mcore-patches audit: {error}", file=sys.stderr)
        return 2
    print(report.as_json() if as_json else report.as_text())
    return report.exit_code
