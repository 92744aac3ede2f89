"""Running with a patch left out."""

from contextlib import contextmanager, nullcontext

import pytest

import mcore_compat
import mcore_patches

# Without these, DSA still builds and runs, on mcore's own core.
CORE_PATCHES = "dsa_core,dsa_chunked,dsa_short,dsa_short_expanded,dsa_loss_padding"


@contextmanager
def skipping(name):
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("MCORE_PATCHES_SKIP", name)
            mcore_patches.undo()
            mcore_patches.apply()
            yield
    finally:
        mcore_patches.undo()
        mcore_patches.apply()


def status_of(name):
    return next(x for x in mcore_patches.status(load=True) if x.name == name)


def in_gate(name):
    """Whether the patch applies here, which must be where its record says that the fault is."""
    status = status_of(name)
    expected = mcore_compat.mcore_in(status.releases)
    assert status.state == ("applied" if expected else "skipped")
    return expected


def assert_needed(name, run, error, message):
    """`run` works, and with only this patch skipped it fails exactly inside the gate."""
    faulty = in_gate(name)
    run()
    with skipping(name), pytest.raises(error, match=message) if faulty else nullcontext():
        run()
