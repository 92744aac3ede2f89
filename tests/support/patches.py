"""Running with a patch left out."""

import os
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

import mcore_compat
import mcore_patches
from mcore_compat.versions import in_range
from mcore_patches.engine import Engine, Gate

# Without these, DSA still builds and runs, on mcore's own core.
CORE_PATCHES = "dsa_core,dsa_chunked,dsa_short,dsa_short_expanded,dsa_loss_padding"
FAULTS_VARIABLE = "MCORE_TEST_FAULTS"
# Builds that misreport their version, and the release whose code they have.
_REALLY = {"0.16.0rc0.dev132713": "0.15.3"}


def release_in(releases):
    """What tests expect goes by the release, so that it does not come from the probes on trial."""
    version = mcore_compat.mcore_version()
    return in_range(_REALLY.get(version, version), releases)


def on_three_releases():
    """The mark for costly tests of our own code, which count as slow on the releases between."""
    chosen = any(map(release_in, ("==0.12.*", "==0.16.*", ">=0.21")))
    return pytest.mark.mcore if chosen else pytest.mark.slow


def fault_shown(name):
    """Tell the matrix that the running test, or a process of its, has seen this patch's fault."""
    if path := os.environ.get(FAULTS_VARIABLE):
        with Path(path).open("a") as faults:
            print(name, file=faults)


def reapply():
    """Also takes back what other libraries have done through our patches."""
    mcore_patches.undo()
    mcore_patches.apply()


@contextmanager
def skipping(name):
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("MCORE_PATCHES_SKIP", name)
            reapply()
            yield
    finally:
        reapply()


@contextmanager
def replaced_first(owner, name, value):
    """As if a fork, or a library that was imported before the patches, had put this in place."""
    mcore_patches.undo()
    stock = vars(owner)[name]
    try:
        setattr(owner, name, value)
        mcore_patches.apply()
        yield
    finally:
        mcore_patches.undo()
        setattr(owner, name, stock)
        mcore_patches.apply()


@contextmanager
def failing(patch):
    """As if this patch had met code that it does not know. A second engine installs it."""
    import_module(patch.target)
    engine = Engine([replace(patch, gate=Gate(">=0", lambda module: module.renamed_upstream))])
    try:
        engine.apply()
        yield
    finally:
        engine.undo()


def status_of(name):
    return next(x for x in mcore_patches.status(load=True) if x.name == name)


def in_gate(name):
    """Whether the patch applies here, which must be where its record says that the fault is."""
    status = status_of(name)
    expected = release_in(status.releases)
    assert status.state == ("applied" if expected else "skipped")
    return expected


def assert_needed(name, run, error, message):
    """`run` works, and with only this patch skipped it fails exactly inside the gate."""
    faulty = in_gate(name)
    run()  # Outside the gate, this is already without the patch.
    if faulty:
        with skipping(name), pytest.raises(error, match=message):
            run()
        fault_shown(name)
