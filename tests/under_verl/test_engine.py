"""verl's own Megatron engine on a GPU, under two releases side by side."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mcore_patches.audit import releases
from support.jobs import ROOT, user_environment
from support.models import VOCABULARY, YARN, oracle, save_tiny

RELEASES = "0.18.2", "0.21.0"
DEEPSEEK_HEADS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}


def save_checkpoint(folder):
    """In bf16 and in shards, as DeepSeek is published. mbridge cannot do without their index."""
    whole = save_tiny("mla", folder / "whole", rope_parameters=DEEPSEEK_ROPE, **DEEPSEEK_HEADS)
    oracle(whole).bfloat16().save_pretrained(folder, max_shard_size="200KB")
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, "t2"))
    special = {"bos_token": "t0", "eos_token": "t1", "pad_token": "t2"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def release_folder(version):
    if root := os.environ.get("MCORE_TEST_RELEASES"):
        return Path(root, version).resolve()
    return releases.install("megatron-core", version, ROOT / ".cache")


def train(version, folder, backend):
    paths = filter(None, [str(release_folder(version)), os.environ.get("PYTHONPATH")])
    environment = user_environment(
        PYTHONPATH=os.pathsep.join(paths), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )
    for switch in ("FLASH", "FUSED", "UNFUSED"):  # Any model built in this process sets them.
        environment.pop(f"NVTE_{switch}_ATTN", None)
    report = folder / f"{version}.json"
    command = [sys.executable, "-m", "support.verl_engine", folder, backend, report]
    return subprocess.run(
        command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True
    ), report


def error(actual, expected):
    actual, expected = torch.tensor(actual), torch.tensor(expected)
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.te
@pytest.mark.parametrize("backend", ["flash", "fused"])
def test_verls_engine_trains_alike_on_two_releases(backend, tmp_path):
    folder = save_checkpoint(tmp_path)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda version: train(version, folder, backend), RELEASES))
    for done, _ in runs:
        print(done.stderr[-2500:] if done.returncode else done.stdout.splitlines()[-1])
    assert [done.returncode for done, _ in runs] == [0, 0]
    old, new = results = [json.loads(report.read_text()) for _, report in runs]
    assert (old["mcore"], new["mcore"]) == RELEASES
    for result in results:
        losses, expected = result["losses"], result["transformers"]
        scores = error(result["log_probs"], expected["log_probs"])
        norm = error(result["grad_norms"][0], expected["grad_norm"])
        print(f"{result['mcore']} is off transformers by {scores:.2%}, its norm by {norm:.2%}")
        assert scores < 0.01
        assert norm < 0.02
        assert losses[0] - 0.03 > losses[1] > losses[2] + 0.03
    assert error(new["log_probs"], old["log_probs"]) < 0.01
    assert new["losses"] == pytest.approx(old["losses"], abs=5e-3)
    assert new["grad_norms"] == pytest.approx(old["grad_norms"], rel=0.02)
