"""The engine, on small modules that the tests write."""

import importlib
import pickle
import sys
import textwrap

import pytest

from mcore_patches.engine import Engine, Gate, Patch

ALWAYS = Gate(">=0", lambda module: True)
BROKEN = Gate(">=0", lambda module: module.gone)
LIBRARY = """
import dataclasses
@dataclasses.dataclass
class Record:
    size: int
def f(x): return x
class Base:
    def method(self, x): return x
    @staticmethod
    def static(x): return x
    @classmethod
    def bound(cls, x): return x
class Child(Base): pass
class Copier(Base):
    method = Base.method
class Caller(Base):
    def method(self, x): return super().method(x)
"""


def plus_one(original, *args):
    return original(*args) + 1


def wrap_all(module, edits):
    edits.wrap(module, "f", plus_one)
    for name in ("method", "static", "bound"):
        edits.wrap(module.Child, name, plus_one)
    edits.set(module, "ADDED", 1)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Writes `library` and its importer `user`, and gives a function that starts an engine."""
    (tmp_path / "library.py").write_text(textwrap.dedent(LIBRARY))
    (tmp_path / "user.py").write_text("from library import f as g")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def start(install=wrap_all, gate=ALWAYS, target="library", others=(), kind="fix", **more):
        patch = Patch("one", kind, target, gate, "It is wrong.", install, **more)
        engine = Engine([patch, *others])
        engine.apply()
        return engine

    yield start
    for name in ("library", "user", "other"):
        sys.modules.pop(name, None)


def results():
    import library
    import user

    methods = [cls().method(0) for cls in (library.Child, library.Copier, library.Caller)]
    return {library.f(0), user.g(0), library.Child().static(0), library.Child.bound(0), *methods}


def snapshot():
    library, user = sys.modules["library"], sys.modules["user"]
    return [dict(vars(x)) for x in (library, user, library.Base, library.Child, library.Copier)]


def state(engine):
    return engine.status()[0].state


def test_patches_a_module_imported_later(start):
    engine = start()
    assert state(engine) == "pending"
    assert results() == {1}
    assert state(engine) == "applied"
    assert type(sys.modules["library"].__loader__).__name__ == "SourceFileLoader"


def test_patches_a_module_imported_earlier_and_undoes_exactly(start):
    assert results() == {0}
    before = snapshot()
    engine = start()
    assert results() == {1}
    engine.undo()
    assert snapshot() == before
    assert state(engine) == "skipped"


def test_undo_reaches_names_imported_after_patching(start):
    engine = start()
    assert results() == {1}
    engine.undo()
    assert results() == {0}


def test_undo_cancels_pending_patches(start):
    start().undo()
    assert results() == {0}


def test_apply_is_idempotent_and_works_after_undo(start):
    engine = start()
    for _ in range(2):
        engine.apply()
        assert results() == {1}
        engine.apply()
        assert results() == {1}
        engine.undo()


def test_a_reloaded_target_is_patched_once(start):
    engine = start()
    results()
    importlib.reload(sys.modules["library"])
    assert results() == {1}
    engine.undo()
    assert results() == {0}


def test_a_patched_function_pickles_by_name(start):
    start()
    import library

    assert pickle.loads(pickle.dumps(library.f)) is library.f


def test_an_override_that_escapes_the_patch_is_reported(start):
    engine = start()
    results()
    assert engine.status()[0].reason == "It is wrong."

    class Rogue(sys.modules["library"].Base):
        def method(self, x):
            return x

    assert "Rogue.method" in engine.status()[0].reason


def fail_halfway(module, edits):
    wrap_all(module, edits)
    edits.wrap(module, "renamed_upstream", plus_one)


def test_a_half_applied_patch_is_rolled_back_and_blocks_only_its_layer(start):
    engine = start(fail_halfway, layer="Caller")
    import library

    assert state(engine) == "failed"
    assert "renamed_upstream" in engine.status()[0].reason
    assert (library.f(0), library.Child().method(0), hasattr(library, "ADDED")) == (0, 0, False)
    with pytest.raises(RuntimeError, match="MCORE_PATCHES_SKIP=one"):
        library.Caller()
    engine.undo()
    assert results() == {0}


@pytest.mark.parametrize("layer", [None, "Renamed", "user_renamed:Layer", "renamed.user:Layer"])
@pytest.mark.parametrize(
    "how", [{"install": fail_halfway}, {"gate": BROKEN}], ids=["edit", "probe"]
)
def test_a_failed_fix_with_no_layer_to_block_blocks_its_whole_module(layer, how, start):
    assert results() == {0}
    before, (library, user) = snapshot(), map(sys.modules.get, ("library", "user"))
    built_earlier = library.Child()
    engine = start(layer=layer, **how)
    assert state(engine) == "failed"
    for code in library.f, user.g, library.Copier, library.Base.static, built_earlier.method:
        with pytest.raises(RuntimeError, match="MCORE_PATCHES_SKIP=one"):
            code(0)
    assert library.Record(3).size == 3
    engine.undo()
    assert snapshot() == before


@pytest.mark.parametrize("first", ["library", "other"])
def test_a_failed_fix_can_block_a_layer_of_another_module(first, start, tmp_path):
    (tmp_path / "other.py").write_text("class Layer: pass")
    engine = start(fail_halfway, layer="other:Layer")
    importlib.import_module(first)
    assert results() == {0}
    import other

    with pytest.raises(RuntimeError, match="MCORE_PATCHES_SKIP=one"):
        other.Layer()
    engine.undo()
    other.Layer()


def test_neither_a_later_patch_nor_a_reload_lifts_a_guard(start):
    def replace(module, edits):
        edits.wrap(module, "f", lambda original, x: x)

    start(fail_halfway, layer="f", others=[Patch("two", "fix", "library", ALWAYS, "", replace)])
    import library

    for _ in range(2):
        with pytest.raises(RuntimeError, match="MCORE_PATCHES_SKIP=one"):
            library.f(0)
        importlib.reload(library)


def test_a_failed_fix_of_a_module_with_no_code_stops_its_import(start):
    start(fail_halfway, target="user")
    with pytest.raises(RuntimeError, match="MCORE_PATCHES_SKIP=one"):
        import user  # noqa: F401


def test_a_failed_speed_up_leaves_the_stock_code_running(start):
    engine = start(fail_halfway, kind="speed-up")
    with pytest.warns(UserWarning, match="could not be applied"):
        assert results() == {0}
    assert state(engine) == "failed"


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (Gate("<0.1", lambda module: True), "applied"),
        (Gate(">=0.1", lambda module: False), "skipped"),
        (Gate(">=0.1"), "applied"),
        (Gate("<0.1"), "skipped"),
    ],
)
def test_the_probe_decides_and_else_the_range(gate, expected, start):
    engine = start(gate=gate)
    assert results() == {int(expected == "applied")}
    assert state(engine) == expected


@pytest.mark.parametrize(("skip", "total"), [("one", 10), (" one, two ", 0), ("all", 0), ("", 11)])
def test_skip_list(skip, total, start, monkeypatch):
    def plus_ten(module, edits):
        edits.wrap(module, "f", lambda original, x: original(x) + 10)

    monkeypatch.setenv("MCORE_PATCHES_SKIP", skip)
    engine = start(others=[Patch("two", "fix", "library", ALWAYS, "", plus_ten)])
    import user

    assert user.g(0) == total
    engine.undo()
    assert user.g(0) == 0


def test_a_misspelt_skip_is_reported(start, monkeypatch):
    monkeypatch.setenv("MCORE_PATCHES_SKIP", "uno")
    with pytest.warns(UserWarning, match="names no patch.*uno"):
        start()


def test_undo_refuses_to_remove_someone_elses_patch(start):
    engine = start()
    import library

    ours, library.f = library.f, abs
    with pytest.raises(RuntimeError, match=r"library\.f was replaced"):
        engine.undo()
    assert (library.f, state(engine)) == (abs, "applied")
    library.f = ours
    engine.undo()
    assert results() == {0}


def test_loading_resolves_pending_patches(start):
    assert start().status(load=True)[0].state == "applied"
    assert start(target="absent.module").status(load=True)[0].state == "skipped"
