"""What an audit found, and how it is shown."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    kind: str
    name: str
    missing: str
    covered_by: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        owner, _, keyword = self.name.rpartition(".")
        what = f"{owner}({keyword}=...)" if self.kind == "keyword" else self.name
        why = "" if self.missing == self.name else f" (no {self.missing.rpartition('.')[2]})"
        cover = f"covered by {self.covered_by}" if self.covered_by else "not covered"
        return f"{self.file}:{self.line}: {self.kind} {what}{why}: {cover}"


@dataclass(frozen=True)
class Unread:
    file: str
    error: str


@dataclass(frozen=True)
class Report:
    mcore: str
    files: int
    findings: list[Finding]
    guarded: list[Finding]
    unread: list[Unread]

    @property
    def exit_code(self) -> int:
        return 2 if self.unread else int(any(not x.covered_by for x in self.findings))

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def as_text(self) -> str:
        uncovered = sum(not x.covered_by for x in self.findings)
        summary = (
            f"megatron-core {self.mcore}. Files read: {self.files}; unread: {len(self.unread)}. "
            f"Findings: {len(self.findings)}; not covered: {uncovered}. "
            f"Guarded uses, which --json lists: {len(self.guarded)}."
        )
        unread = [f"{x.file}: could not be read: {x.error}" for x in self.unread]
        return "\n".join([*map(str, self.findings), *unread, summary])
