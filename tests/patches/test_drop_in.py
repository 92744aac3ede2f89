"""`import mcore_patches` in new processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import megatron.core
import packaging
import pytest

import mcore_compat
from mcore_compat.versions import in_range
from support.jobs import ROOT, run_python

# Two patches wrap that class's forward: one for packs, and one for context parallelism.
PATCHED = """
from megatron.core.transformer.dot_product_attention import DotProductAttention as Attention
def depth(function):
    return 1 + depth(function.__wrapped__) if hasattr(function, "__wrapped__") else 0
"""
IMPORT = "import mcore_patches, torch\ntorch.cuda.is_available() or mcore_patches.cpu_mode()\n"


def test_the_import_loads_neither_torch_nor_mcore():
    code = "import sys, mcore_patches, mcore_compat; mcore_patches.status(); print(*sys.modules)"
    assert {"torch", "megatron.core", "ray"}.isdisjoint(run_python(code).split())


@pytest.fixture
def base_install(tmp_path):
    """The command line of `mcore-patches` where only this project and packaging are installed."""
    shutil.copytree(Path(packaging.__file__).parent, tmp_path / "packaging")
    paths = [str(x) for x in (ROOT / "compat", ROOT / "patches", tmp_path)]
    code = f"import sys; sys.path += {paths}; from mcore_patches.cli import main; sys.exit(main())"
    return [sys.executable, "-ISc", code]


def test_check_says_that_mcore_is_absent(base_install):
    done = subprocess.run([*base_install, "check"], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == "There is nothing to check: megatron-core is not installed.\n"


def test_works_with_only_the_base_install(base_install):
    report = json.loads(subprocess.check_output([*base_install, "status", "--json"], text=True))
    assert report["versions"]["megatron-core"] is None
    assert {(x["state"], x["reason"]) for x in report["patches"]} == {
        ("skipped", f"{package} is not installed") for package in ("megatron", "fla", "verl")
    }


def test_a_second_import_adds_no_layer_and_undo_restores_stock():
    code = f"""{IMPORT}{PATCHED}
import importlib, sys
print(depth(Attention.forward))
importlib.reload(mcore_patches)
for name in [x for x in sys.modules if x.startswith("mcore_patches")]:
    del sys.modules[name]
import mcore_patches
print(depth(Attention.forward))
mcore_patches.undo()
print(depth(Attention.forward), torch.cuda.current_device.__module__)
print(sys.modules.get("transformer_engine", True) is None)
"""
    assert run_python(code).split()[-5:] == ["2", "2", "0", "torch.cuda", "False"]


def test_patches_mcore_imported_earlier_and_leaves_torch_alone():
    code = f"""{PATCHED}
import torch
before = dict(vars(torch.cuda))
import mcore_patches
print(depth(Attention.forward), vars(torch.cuda) == before)
"""
    assert run_python(code).split()[-2:] == ["2", "True"]


def test_cpu_mode_ignores_the_skip_list():
    code = "import mcore_patches as p; p.cpu_mode(); print(*[x.name for x in p.status(load=True)"
    code += " if x.state == 'applied'])"
    assert run_python(code, MCORE_PATCHES_SKIP="all") == "cpu_torch cpu_mcore"


@pytest.mark.parametrize(
    ("rest", "warnings"),
    [
        ("MINOR = 22\nPATCH = 0\nPRE_RELEASE = 'rc0'", 1),
        ("MINOR = 21\nPATCH = 0\nPRE_RELEASE = 'rc0'", 0),
        ("MINOR = 16\nPATCH = 1\nPRE_RELEASE = '.rocm'", 0),
        ("MINOR = 16\nPATCH = '1_npu'", 0),
        ("", 1),
    ],
    ids=["newer", "pre-release", "rocm", "npu", "unreadable"],
)
def test_any_version_imports_and_an_untested_one_gets_one_warning(rest, warnings, tmp_path):
    core = tmp_path / "megatron/core"
    core.mkdir(parents=True)
    (core / "__init__.py").touch()
    (core / "package_info.py").write_text(f"MAJOR = 0\n{rest}\n")
    code = f"""import sys, warnings, mcore_patches
sys.path.insert(0, {str(tmp_path)!r})
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import megatron.core
    mcore_patches.apply()
print(sum("untested" in str(x.message) for x in caught))
"""
    assert run_python(code) == str(warnings)


@pytest.mark.parametrize("version", ["3.6.0+git9c", "3.6.0.rocm7.1", "3.6.0-xpu", "v3.4.0rc1"])
def test_a_vendors_build_counts_as_its_release(version):
    assert in_range(version, ">=3.4,<3.7.1")
    assert not in_range(version, "<3.4")


@pytest.mark.slow
@pytest.mark.parametrize("level", ["1", "2"])
def test_python_without_assertions_or_docstrings_gets_the_same_patches(level):
    code = IMPORT + "print('states', *[x.name + x.state for x in mcore_patches.status(load=True)])"
    plain, optimized = (run_python(code, PYTHONOPTIMIZE=x).split("states")[1] for x in ("", level))
    assert optimized.split() == plain.split()


@pytest.mark.mcore
def test_the_version_is_that_of_the_imported_package():
    assert mcore_compat.mcore_version() == megatron.core.__version__.split("+")[0]


def test_status_command():
    code = "from mcore_patches.cli import main; raise SystemExit(main(['status']))"
    rows = [line.split()[:2] for line in run_python(code).splitlines()]
    assert ["megatron-core", mcore_compat.mcore_version()] in rows
    assert ["local_attention_packed", "applied"] in rows
    assert ["mla_packed_shape", "skipped"] in rows
