"""The drop-in import, with no CPU mode, where no GPU can be seen."""

import pytest
from torch.utils import cpp_extension

from support.jobs import run_python
from support.patches import assert_needed, in_gate

pytestmark = pytest.mark.mcore

IMPORT = """
import mcore_patches, torch
before = {name: x for name, x in vars(torch.cuda).items() if callable(x)}
import megatron.core
print(all(vars(torch.cuda)[name] is x for name, x in before.items()))
"""


def test_mcore_imports_without_a_gpu(tmp_path, monkeypatch):
    if not in_gate("import_without_gpu"):
        pytest.skip("this release builds nothing on import")
    if cpp_extension.CUDA_HOME is None:
        pytest.skip("without a CUDA toolkit, torch raises an error that mcore expects")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)

    def run():
        printed = run_python(IMPORT, CUDA_VISIBLE_DEVICES="", TORCH_EXTENSIONS_DIR=str(tmp_path))
        assert printed.split()[-1] == "True"

    assert_needed("import_without_gpu", run, AssertionError, "IndexError: list index out of range")
