"""The manual says what the code does."""

import re

import pytest

import mcore_compat
from mcore_patches.fixes import PATCHES
from mcore_trainer.config.reading import _TYPES
from support.jobs import ROOT, run_python


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.mcore
def test_the_compat_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", page("compat.md"), flags=re.DOTALL)
    assert float(run_python(code, GLOO_SOCKET_IFNAME="lo").split()[-1]) > 0


def test_every_patch_name_and_key_is_documented():
    tables = page("patches.md") + page("attention.md")
    assert [x.name for x in PATCHES if f"`{x.name}` | {x.kind}" not in tables] == []
    assert [x for x in mcore_compat.__all__ if f"`{x}" not in page("compat.md")] == []
    words = set(re.findall(r"[a-z]+", page("configuration.md")))
    assert [key for key in _TYPES if not words.issuperset(re.findall(r"[a-z]+", key))] == []
