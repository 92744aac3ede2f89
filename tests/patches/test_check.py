"""`mcore-patches check` passes a sound stack, and fails one that is not."""

import re
import subprocess
import sys

import pytest
import torch

import mcore_compat
from mcore_compat.kernels import varlen
from mcore_compat.kernels.dsa import selection
from mcore_compat.kernels.flash import CausalAttention, Segments
from mcore_compat.kernels.gdn import chunked
from mcore_patches.check import cases, stack
from mcore_patches.check.advice import advice
from mcore_patches.check.command import report
from support.jobs import user_environment
from support.layouts import ON_GPU
from support.models import TINY
from support.patches import skipping

on_cpu = pytest.mark.skipif(ON_GPU, reason="it breaks the functions that run on the CPU")


def verdicts(printed):
    return dict(re.findall(r"^(MLA|DSA, \w+|GDN) +(\w+)", printed, flags=re.MULTILINE))


@pytest.mark.mcore
@pytest.mark.parametrize("family", ["mla", "dsa", "gdn"])
def test_a_layer_is_ok_or_absent(family, dtype):
    if ON_GPU and dtype == torch.float32:
        pytest.skip("on a GPU, the command runs in bf16")
    exists = {"gdn": "qwen3_5"}.get(family, family) in TINY
    results = [cases.run(case, dtype) for case in cases.cases() if case.family == family]
    assert {(x.verdict, x.cause) for x in results} == {("ok" if exists else "absent", "")}
    assert all(len(x.errors) == 9 * exists for x in results)


@on_cpu
@pytest.mark.parametrize("factor", [1.3, float("nan")])
def test_a_wrong_gradient_behind_a_right_output_fails(factor, monkeypatch, capsys):
    attend = varlen._by_length

    def wrong(query, *args):
        query.register_hook(lambda grad: grad * factor)
        return attend(query, *args)

    monkeypatch.setattr(varlen, "_by_length", wrong)
    assert report(["mla", "gdn"]) == 1
    printed = " ".join((raw := capsys.readouterr().out).split())
    assert verdicts(raw) == {"MLA": "wrong", "GDN": "ok"}
    assert f"linear_q_up_proj.weight is {'30.00' if factor == 1.3 else 'inf'}% off" in printed
    assert "the output is" not in printed


@on_cpu
def test_an_indexer_that_picks_other_keys_fails(monkeypatch, capsys):
    select = selection.select_keys
    monkeypatch.setattr(selection, "select_keys", lambda x, spans, k: select(x, spans, k + 1))
    assert report(["dsa"]) == 1
    assert verdicts(capsys.readouterr().out) == {"DSA, long": "wrong", "DSA, short": "wrong"}


@on_cpu
def test_a_leak_between_sequences_fails(monkeypatch, capsys):
    convolve = chunked.causal_conv
    monkeypatch.setattr(chunked, "causal_conv", lambda *x: convolve(*x[:3], x[3][[0, -1]]))
    assert report(["gdn"]) == 1
    assert verdicts(capsys.readouterr().out) == {"GDN": "wrong"}


@on_cpu
def test_a_crash_is_named_and_the_other_layers_still_run(capsys):
    with skipping("local_attention_mla"):
        assert report(["mla", "gdn"]) == 1
    printed = capsys.readouterr().out
    assert verdicts(printed) == {"MLA": "crashed", "GDN": "ok"}
    assert "Cause: TypeError" in printed
    assert "Unset MCORE_PATCHES_SKIP" in printed


@pytest.mark.te
@pytest.mark.mcore
def test_cudnn_is_named_as_the_back_end(capsys, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    assert report(["mla"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"cuDNN loaded by TE +9\.\d+", printed)
    assert "on cuDNN, through Transformer Engine" in printed


def test_the_back_end_is_read_from_the_graph(device):
    x = torch.randn(16, 1, 16, device=device, requires_grad=True)
    output = CausalAttention.apply(
        x, x, x, Segments.apart(torch.tensor([0, 16], device=device), 16), 1.0
    )
    assert stack.back_end(output * 2) == "mcore-compat's Triton kernels"
    assert stack.back_end(x * 2) == "PyTorch"


@pytest.mark.parametrize(("cudnn", "known"), [("9.14.0", True), ("9.19.0", False)])
def test_advice_on_cudnn(cudnn, known):
    text = " ".join(advice("wrong", "cuDNN, through Transformer Engine", cudnn, []))
    assert ("mla_value_unpadded" in text, "CUDNN_HOME" in text) == (known, True)


@pytest.mark.parametrize(("skip", "code", "verdict"), [("", 0, "ok"), ("all", 1, "crashed")])
def test_the_command_without_a_gpu(skip, code, verdict):
    main = "from mcore_patches.cli import main; raise SystemExit(main(['check']))"
    environment = user_environment(MCORE_PATCHES_SKIP=skip, CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(
        [sys.executable, "-c", main], env=environment, capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    assert list(verdicts(done.stdout).values()) == [verdict] * 4
    assert re.search(f"megatron-core +{mcore_compat.mcore_version()}", done.stdout)
