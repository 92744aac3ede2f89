"""The audit, against Python itself: what it reports raises, and what it passes runs."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from matrix import install
from mcore_patches.audit.run import audit
from mcore_patches.cli import main
from mcore_patches.engine import Gate, Patch
from support.jobs import run_python

# A small library in mcore's place, with each way in which mcore hides a name from a reader.
LIBRARY = {
    "package_info.py": "MAJOR = 0\nMINOR = 30\nPATCH = 1\nPRE_RELEASE = ''\n__version__ = '0.30.1'",
    "__init__.py": """
        from megatron.core import state
        from .package_info import __version__
        from .models import Model
        mpu = state
    """,
    "state.py": """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from .models import Model
        else:
            at_run_time = 1
        first, (second, third) = 1, (2, 3)
        def rank(group=None, /, *, stage=None): ...
        def anything(**options): ...
        def _with_retries(function):
            return lambda retries=0: function()
        @_with_retries
        def connect(): ...
        def _start():
            global late
            late = 1
        _start()
        try:
            from absent_library import fused
        except ImportError:
            fused = None
        if first:
            def either(new=None): ...
        else:
            def either(old=None): ...
    """,
    "models.py": """
        import abc, enum
        from dataclasses import dataclass
        @dataclass
        class BaseConfig:
            width: int = 1
        @dataclass
        class Config(BaseConfig):
            depth: int = 1
        class Base(abc.ABC):
            def __init__(self, config=None): ...
            def forward(self, tokens=None): ...
            def __call__(self, mask=None): ...
        class Model(Base): ...
        Model.added = 1
        class Kind(enum.Enum):
            dense = 1
        class Table(dict): ...
        class Slim:
            __slots__ = ("size",)
    """,
    "starred.py": "from .state import *",
    "no_init/leaf.py": "value = 1",
    "removed/__pycache__/old.pyc": "",
    "alias.py": "import sys\nfrom megatron.core import state as _to\nsys.modules[__name__] = _to",
    "forwarding.py": """
        from importlib import import_module
        def deprecated_module(old, new):
            return lambda name: getattr(import_module(new), name), list
    """,
    "moved.py": """
        from .forwarding import deprecated_module
        __getattr__, __dir__ = deprecated_module(__name__, "megatron.core.state")
    """,
    "lazy.py": """
        def __getattr__(name):
            if name == "legacy":
                return 1
            raise AttributeError(name)
    """,
    "dynamic.py": "def __getattr__(name):\n    return name",
    "generated.py": "for name in 'ab':\n    globals()[name] = 1",
}
HEAD = "import megatron.core as core\nfrom megatron.core import mpu, models\n"

RUNS = [
    "from megatron.core.state import second, late, fused, at_run_time, __file__",
    "from megatron.core.starred import rank; rank(stage=1)",
    "from megatron.core.no_init import leaf; leaf.value",
    "from megatron.core.alias import rank",
    "from megatron.core.moved import rank",
    "from megatron.core.lazy import legacy",
    "from megatron.core.dynamic import whatever",
    "from megatron.core.generated import a",
    "mpu.anything(x=1); mpu.connect(retries=1); mpu.either(new=1)",
    "models.Config(width=1, depth=2); core.Model(config=1).forward(tokens=1)",
    "core.Model.forward, core.Model.added, core.Model.__name__, models.Slim.size",
    "models.Kind.dense.value, models.Table.keys, models.Table(x=1)",
    "model = core.Model(); model(mask=1); model.own = 1; model.own",
    "def f(mpu): mpu.real\nf(1)",
    "[mpu.real for mpu in [1]]",
    "mpu = 1; mpu.real",
    "def f():\n    global mpu\n    mpu = 1\nf(); mpu.real",
    "def f():\n    x: mpu.gone = 1\nf()",
    "mpu.gone = 1; core.state.gone",
    "import sys; sys.modules['megatron.core.gone'] = sys; from megatron.core.gone import path",
    "core.Model.__init__ = lambda self, extra: None; core.Model(extra=1)",
    "getattr(mpu, 'gone', None)",
    "try: import megatron.core.gone\nexcept ImportError: pass",
    "try: from megatron.core import gone; mpu.also_gone\nexcept (OSError, ImportError): pass",
    "try: from megatron.core import gone\nexcept Exception: pass\nelse: mpu.also_gone",
    "try: from megatron.core import state\nexcept ImportError: from megatron.core import gone",
    "try: mpu.rank(gone=1)\nexcept TypeError: mpu.rank()",
    "try: from megatron.core import gone\nexcept ImportError: gone = None\nif gone: mpu.new",
    "try: import megatron.core.gone; OK = True\nexcept ImportError: OK = False\nif OK: mpu.new",
    "import contextlib\nwith contextlib.suppress(ImportError): import megatron.core.gone",
    "from typing import TYPE_CHECKING\nif TYPE_CHECKING: import megatron.core.gone",
    "if hasattr(mpu, 'gone'): mpu.gone",
    "hasattr(mpu, 'gone') and mpu.gone",
    "mpu.rank if hasattr(mpu, 'rank') else mpu.gone",
    "if hasattr(mpu, 'gone'): new = True\nelse: new = False\nif new: mpu.gone",
    "def f():\n    if not hasattr(mpu, 'gone'): return\n    mpu.gone\nf()",
    "def new(): return hasattr(mpu, 'gone')\nif new(): mpu.gone",
    "import inspect\nknown = inspect.signature(mpu.rank).parameters\n"
    "if 'gone' in known: mpu.rank(gone=1)",
    "from packaging.version import parse\nif parse(core.__version__) < parse('0.9'): mpu.gone",
]
# The last line of each raises, for want of the name beside it.
RAISES = [
    ("import megatron.core.gone.deep", "import", "gone"),
    ("import megatron.core.removed.old", "import", "removed"),
    ("from megatron.core.gone import *", "import", "gone"),
    ("from megatron.core.mpu import rank", "import", "mpu"),
    ("from megatron.core.state import Model", "import", "state.Model"),
    ("from megatron.core.starred import gone", "import", "starred.gone"),
    ("from megatron.core.alias import gone", "import", "alias.gone"),
    ("from megatron.core.moved import gone", "import", "moved.gone"),
    ("from megatron.core.lazy import gone", "import", "lazy.gone"),
    ("from megatron.core import gone; gone.deep", "import", "gone"),
    ("import importlib\nimportlib.import_module('megatron.core.gone')", "import", "gone"),
    ("mpu.gone.deep", "attribute", "mpu.gone"),
    ("import megatron.core.state\nmegatron.core.state.gone", "attribute", "state.gone"),
    ("short = mpu\nshort.gone", "attribute", "mpu.gone"),
    ("getattr(mpu, 'gone')", "attribute", "mpu.gone"),
    ("core.Model.gone", "attribute", "Model.gone"),
    ("models.Kind.gone", "attribute", "models.Kind.gone"),
    ("old = mpu.gone; mpu.gone = old", "attribute", "mpu.gone"),
    ("mpu.rank(gone=1)", "keyword", "mpu.rank.gone"),
    ("mpu.rank(group=1)", "keyword", "mpu.rank.group"),
    ("from megatron.core.moved import rank\nrank(gone=1)", "keyword", "moved.rank.gone"),
    ("import functools\nfunctools.partial(mpu.rank, gone=1)()", "keyword", "mpu.rank.gone"),
    ("models.Config(width=1, gone=1)", "keyword", "models.Config.gone"),
    ("core.Model(gone=1)", "keyword", "Model.gone"),
    ("model = core.Model()\nmodel.forward(gone=1)", "keyword", "Model.forward.gone"),
    (
        "@lambda cls: cls()\nclass A(core.Model):\n def __init__(self): super().__init__(gone=1)",
        "keyword",
        "Model.__init__.gone",
    ),
    ("try: import megatron.core.a\nexcept ImportError: import megatron.core.b", "import", "b"),
    ("if hasattr(mpu, 'rank'): mpu.gone", "attribute", "mpu.gone"),
    ("import sys\nif sys.argv: mpu.gone", "attribute", "mpu.gone"),
    (
        "try: import megatron.core.state; OK = True\nexcept ImportError: OK = False\n"
        "if OK: mpu.gone",
        "attribute",
        "mpu.gone",
    ),
    (
        "from packaging.version import parse\nnew = parse(core.__version__) >= parse('0.9')\n"
        "if new: mpu.gone",
        "attribute",
        "mpu.gone",
    ),
]
NO_GUARDS = [
    "try: mpu.gone\nexcept ImportError: pass",
    "try: from megatron.core import gone\nexcept ModuleNotFoundError: pass",
    "try: import megatron.core.gone\nexcept ImportError: raise",
    "try:\n    def f(): import megatron.core.gone\nexcept ImportError: pass\nf()",
    "def f():\n    if not hasattr(mpu, 'new'): return\nf(); mpu.gone",
]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    write(folder / "megatron/core", LIBRARY)
    return str(folder)


def run_and_audit(code, library, folder):
    """What the code prints on standard error as it runs, and its findings."""
    file = write(folder, {"job.py": HEAD + code}) / "job.py"
    # Without `site`, so that the installed megatron-core is out of reach.
    (folder / "packaging").symlink_to(Path(importlib.util.find_spec("packaging").origin).parent)
    environment = os.environ | {"PYTHONPATH": library}
    done = subprocess.run(
        [sys.executable, "-S", file], env=environment, capture_output=True, text=True
    )
    report = audit(file, library, [])
    assert report.unread == []
    return done.stderr, report.findings


@pytest.mark.parametrize("code", RUNS)
def test_code_that_runs_has_no_finding(code, library, tmp_path):
    assert run_and_audit(code, library, tmp_path) == ("", [])


@pytest.mark.parametrize(("code", "kind", "missing"), RAISES)
def test_code_that_raises_has_one(code, kind, missing, library, tmp_path):
    error, findings = run_and_audit(code, library, tmp_path)
    assert missing.rpartition(".")[2] in error.splitlines()[-1]
    line = len((HEAD + code).splitlines())
    assert [(x.line, x.kind, x.missing) for x in findings] == [
        (line, kind, f"megatron.core.{missing}")
    ]


@pytest.mark.parametrize("code", NO_GUARDS)
def test_a_guard_that_does_not_catch_hides_nothing(code, library, tmp_path):
    error, (finding,) = run_and_audit(code, library, tmp_path)
    assert "gone" in error.splitlines()[-1]
    assert finding.missing.endswith(".gone")


def test_neither_side_is_run(tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    write(tmp_path / "megatron/core", {**LIBRARY, "__init__.py": trap})
    write(tmp_path, {"job.py": trap + "from megatron.core import gone"})
    assert len(audit(tmp_path / "job.py", str(tmp_path), []).findings) == 1
    assert not (tmp_path / "ran").exists()


def test_what_a_class_inherits_from_torch_is_known(tmp_path):
    layer = "import torch\nclass Layer(torch.nn.Module): ..."
    write(tmp_path / "megatron/core", {**LIBRARY, "layer.py": layer})
    code = "from megatron.core.layer import Layer\nLayer.state_dict\nLayer.gone"
    findings = audit(write(tmp_path, {"job.py": code}) / "job.py", str(tmp_path), []).findings
    assert [x.name for x in findings] == ["megatron.core.layer.Layer.gone"]


def patch(target, *covers, releases=">=0.12", **more):
    names = tuple(f"megatron.core.{name}" for name in covers)
    return Patch("mine", "fix", target, Gate(releases), "", print, covers=names, **more)


USES = "from megatron.core.gone import thing\nmpu.lost\nmpu.lost_too\nmpu.rank(extra=1)"


@pytest.mark.parametrize(
    ("mine", "lines"),
    [
        (patch("megatron.core"), []),
        (patch("megatron.core", "gone"), [3]),
        (patch("megatron.core", "gone.thing", "state.lost"), [3, 4]),
        (patch("megatron.core", "gone.other", "state", "state.rank"), []),
        (patch("megatron.core", "state.rank.extra"), [6]),
        (patch("megatron.core", "gone", releases="<0.30"), []),
    ],
)
def test_a_patch_covers_the_names_it_lists(mine, lines, library, tmp_path):
    report = audit(write(tmp_path, {"job.py": HEAD + USES}), library, [mine])
    assert len(report.findings) == 4
    assert [x.line for x in report.findings if x.covered_by == "mine"] == lines


@pytest.mark.parametrize(
    ("mine", "covered"),
    [
        (patch("peer.models.fix", "gone"), {"peer/models/fix.py"}),
        (patch("peer.models", "gone"), {"peer/models/__init__.py"}),
        (
            patch("peer.models", "gone", submodules=True),
            {"peer/models/__init__.py", "peer/models/fix.py"},
        ),
    ],
)
def test_a_patch_of_another_library_covers_only_its_target(mine, covered, library, tmp_path):
    names = "peer/models/fix.py", "peer/models/__init__.py", "peer/fix.py", "mypeer/models/fix.py"
    write(tmp_path, dict.fromkeys(names, "import megatron.core.gone"))
    findings = audit(tmp_path, library, [mine]).findings
    assert len(findings) == len(names)
    assert {x.file for x in findings if x.covered_by} == {str(tmp_path / x) for x in covered}


def test_the_exit_code_and_both_outputs(library, tmp_path, capsys, monkeypatch):
    command = ["audit", str(tmp_path), "--mcore", library]
    gone = "import megatron.core.gone"
    write(tmp_path, {"env/pyvenv.cfg": "", "env/a.py": gone, ".hidden/a.py": gone})
    write(tmp_path, {"job.py": f"try: {gone}\nexcept ImportError: raise SystemExit('Upgrade.')"})
    assert main([*command, "--json"]) == 0
    assert [x["line"] for x in json.loads(capsys.readouterr().out)["guarded"]] == [1]

    write(tmp_path, {"job.py": f"\n{gone}"})
    assert main(command) == 1
    assert "job.py:2: import megatron.core.gone: not covered" in capsys.readouterr().out

    monkeypatch.setattr("mcore_patches.audit.command.PATCHES", [patch("megatron.core", "gone")])
    assert main([*command, "--json"]) == 0
    finding = {"file": str(tmp_path / "job.py"), "line": 2, "kind": "import", "covered_by": "mine"}
    finding |= dict.fromkeys(["name", "missing"], "megatron.core.gone")
    report = {"mcore": "0.30.1", "files": 1, "findings": [finding], "guarded": [], "unread": []}
    assert json.loads(capsys.readouterr().out) == report


@pytest.mark.parametrize("content", [b"def f(:", b"x = '\xff'", b"\0"])
def test_a_file_that_cannot_be_parsed_is_named(content, library, tmp_path, capsys):
    write(tmp_path, {"job.py": "import megatron.core.gone"})
    (tmp_path / "broken.py").write_bytes(content)
    assert main(["audit", str(tmp_path), "--mcore", library]) == 2
    shown = capsys.readouterr().out
    assert "broken.py: could not be read" in shown
    assert "job.py:1" in shown


def test_so_is_one_of_mcore(tmp_path):
    write(tmp_path / "megatron/core", {**LIBRARY, "lazy.py": "def f(:"})
    write(tmp_path, {"job.py": "from megatron.core.lazy import legacy"})
    report = audit(tmp_path / "job.py", str(tmp_path), [])
    assert (report.exit_code, report.findings) == (2, [])
    assert [Path(x.file).name for x in report.unread] == ["lazy.py"]


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """The only place where pip looks. The user's cache is empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    write(tmp_path, {"job.py": "import megatron.core.gone", "empty/notes.txt": ""})
    return tmp_path


@pytest.mark.parametrize(
    ("path", "version", "message"),
    [
        ("job.py", "latest", "neither a version"),
        ("job.py", "", "neither a version"),
        ("job.py", "../0.21.0", "neither a version"),
        ("job.py", "0.21.0 --pre", "neither a version"),
        ("job.py", "0.99", "could not fetch"),
        ("absent", "0.21.0", "not found"),
        ("empty", "0.21.0", "no Python files"),
    ],
)
def test_bad_input(path, version, message, wheels, capsys):
    assert main(["audit", str(wheels / path), "--mcore", version]) == 2
    assert message in capsys.readouterr().err
    assert list(wheels.glob("cache/*/*/*")) == []


@pytest.mark.parametrize(
    "tag", ["cp311-cp311-manylinux_2_28_x86_64", "cp312-cp312-manylinux_2_28_aarch64"]
)
def test_a_release_is_installed_once_from_any_wheel(tag, wheels):
    wheel = wheels / f"megatron_core-0.30.1-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in "package_info.py", "__init__.py":
            archive.writestr(f"megatron/core/{name}", textwrap.dedent(LIBRARY[name]))
        about = {
            "METADATA": "Metadata-Version: 2.1\nName: megatron-core\nVersion: 0.30.1\n"
            "Requires-Dist: absent-library\n",
            "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            "RECORD": "",
        }
        for name, text in about.items():
            archive.writestr(f"megatron_core-0.30.1.dist-info/{name}", text)
    command = ["audit", str(wheels / "job.py"), "--mcore", "0.30.1"]
    assert main(command) == 1
    wheel.unlink()
    assert main(command) == 1


def test_only_the_audit_needs_griffe():
    code = """if True:
        import sys
        sys.modules["griffe"] = None
        from mcore_patches.cli import main
        assert "mcore_patches.audit" not in sys.modules
        sys.stderr = sys.stdout
        print(main(["audit", ".", "--mcore", "0.21.0"]))
    """
    message, exit_code = run_python(code).splitlines()
    assert ("mcore-compat[audit]" in message, exit_code) == (True, "2")


def audit_verl(version):
    release = install("megatron-core", version)
    verl = Path(importlib.util.find_spec("verl").origin).parent
    assert (verl / "version/version").read_text().strip() == "0.9.1"
    report = audit(verl, str(release), [])
    assert report.unread == []
    return release, report.findings


TRY = """
import functools, importlib, json, os
os.environ["MCORE_PATCHES_SKIP"] = "all"
import mcore_patches
mcore_patches.cpu_mode()
import megatron.core

def attempt(kind, name):
    owner, _, last = name.rpartition(".")
    if kind == "import":
        return exec(f"from {owner} import {last}")
    parts = owner.split(".")
    for end in range(2, len(parts) + 1):
        try:
            importlib.import_module(".".join(parts[:end]))
        except ModuleNotFoundError:
            break
    found = functools.reduce(getattr, parts[1:], megatron)
    return found(**{last: None}) if kind == "keyword" else getattr(found, last)

errors = []
for kind, name in json.loads(os.environ["USES"]):
    try:
        attempt(kind, name)
        errors.append("")
    except (ImportError, AttributeError, TypeError) as error:
        errors.append(str(error))
print(json.dumps([megatron.core.__version__, errors]))
"""


def unconfirmed(findings, release, version):
    """The findings that do not raise, on the real release, for want of their own name."""
    paths = os.pathsep.join(filter(None, [str(release), os.environ.get("PYTHONPATH")]))
    uses = json.dumps([(x.kind, x.name) for x in findings])
    found, errors = json.loads(run_python(TRY, PYTHONPATH=paths, USES=uses).splitlines()[-1])
    assert found.partition("+")[0] == version  # Inside a clone, mcore adds the commit.
    tried = zip(findings, errors, strict=True)
    return [x for x, error in tried if f"{x.missing.rpartition('.')[2]}'" not in error]


def test_verl_on_0_21():
    _, findings = audit_verl("0.21.0")
    strategies = "async_utils", "filesystem_async", "base"
    random = "detach_variable", "gather_split_1d_tensor", "safely_set_viewless_tensor_data"
    assert {x.missing for x in findings} >= {
        *(f"megatron.core.dist_checkpointing.strategies.{name}" for name in strategies),
        *(f"megatron.core.tensor_parallel.random.{name}" for name in random),
    }


def test_every_finding_for_verl_on_0_18_raises():
    release, findings = audit_verl("0.18.2")
    assert any(x.name.endswith("strategies.base.async_calls") for x in findings)
    assert unconfirmed(findings, release, "0.18.2") == []
