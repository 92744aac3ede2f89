"""Each parallel layout gives a single rank's rollouts, gradients and checkpoints."""

import json
import subprocess
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from support import layout_case
from support.fp8 import quantize
from support.jobs import ROOT, ranks_command, state_of, user_environment
from support.models import TINY, save_multimodal, save_tiny
from support.patches import on_three_releases, release_in

pytestmark = [
    on_three_releases(),
    pytest.mark.skipif(torch.cuda.is_available(), reason="runs over gloo"),
]
MEGATRON = "actor_rollout_ref.actor.megatron"
FIELDS = f"{MEGATRON}.override_transformer_config"
GRPO = "algorithm.adv_estimator=grpo"
LORA = [f"{x}.model.lora_rank=2" for x in ("actor_rollout_ref", "critic")]
SPLIT = f"{FIELDS}.linear_decoupled_in_proj=true"
OFFLOAD = [
    f"{x}.{y}_offload=true"
    for x in (MEGATRON, "critic.megatron")
    for y in ("param", "grad", "optimizer")
]
LAYOUTS = {
    "dp": (2, {}),
    "tp": (2, {"tp": 2}),
    "pp": (2, {"pp": 2}),
    "cp": (2, {"cp": 2}),
    "ep": (2, {"ep": 2}),
    "tp_pp": (4, {"tp": 2, "pp": 2}),
    "tp_ep": (4, {"tp": 2, "ep": 2}),
    "tp_cp": (4, {"tp": 2, "cp": 2}),
    "pp_dp": (4, {"pp": 2}),
    "cp_ep_dp": (4, {"cp": 2, "ep": 2}),
}
SLOW = {"tp_ep", "tp_cp", "pp_dp", "cp_ep_dp"}
FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
FOUR_LAYERS |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
# Each case: its tiny model, changes to that, and settings. The vocabulary of 97 needs padding.
CASES = {
    "tied": ("qwen2", {}, OFFLOAD),
    "one_kv_head": ("qwen3", {"num_key_value_heads": 1}, [GRPO]),
    "moe": ("qwen3_moe", {}, [f"{FIELDS}.recompute_granularity=full"]),
    "mla": ("mla_direct_query", {}, [GRPO, f"{MEGATRON}.use_distributed_optimizer=false"]),
    "mla_moe": ("mla_moe", {}, [GRPO]),
    "lora": ("mla_moe", {}, LORA),
    "dsa": ("dsa_glm", {}, [GRPO]),
    "dsa_shared": ("dsa_shared", {}, [GRPO]),
    "gdn": ("qwen3_5", FOUR_LAYERS | {"num_key_value_heads": 1}, [GRPO]),
    "gdn_moe": ("qwen3_next", FOUR_LAYERS, [GRPO]),
    "gdn_split_lora": ("qwen3_5", FOUR_LAYERS, [GRPO, SPLIT, LORA[0]]),
    "gdn_split": ("qwen3_5", FOUR_LAYERS, [GRPO, SPLIT]),
    "gdn2": ("gdn2", FOUR_LAYERS, [GRPO]),
    "stacked_fp8": ("qwen3_5_moe", FOUR_LAYERS, [GRPO]),
}
PUBLIC = ["tied", "mla_moe"]
HAS_EXPERTS = {"moe", "mla_moe", "lora", "dsa", "gdn_moe", "stacked_fp8"}


def cases_of(layout):
    names = [name for name, (model, _, _) in CASES.items() if model in TINY]
    return [name for name in names if name in HAS_EXPERTS or "ep" not in layout]


def refusal(name, layout):
    """The release that the error must name, if the installed one lacks the layout."""
    first = {"dsa": "0.19", "gdn": "0.18", "sta": "0.18"}.get(name[:3]) if "cp" in layout else None
    if not first and "tp" in layout and CASES[name][1].get("num_key_value_heads") == 1:
        first = "0.17" if name == "gdn" else "0.16"
    return first if first and not release_in(f">={first}") else None


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A case's arguments and result on one rank. It starts one step in, so no gradient is zero."""
    root = tmp_path_factory.mktemp("single")

    @cache
    def single(kind, name):
        tiny, changes, settings = CASES[name]
        folder = root / kind / name
        if name == "stacked_fp8":
            model, _ = quantize(save_multimodal(tiny, folder / "model", True, **changes), folder)
        else:
            model = save_tiny(tiny, folder / "model", **changes)
        if kind == "step":
            fast = [f"{x}.optim.lr=0.01" for x in (layout_case.ACTOR, "critic")]
            layout_case.step(model, settings + fast, None, folder / "first")
        arguments = [str(model), settings, str(folder / "first/after")]
        return arguments, getattr(layout_case, kind)(*arguments, folder), folder

    return single


@pytest.fixture(scope="module")
def split(single, tmp_path_factory):
    """The folder of a layout's results. One set of ranks runs all of its cases."""

    @cache
    def split(layout):
        root, (ranks, sizes) = tmp_path_factory.mktemp(layout), LAYOUTS[layout]
        names = cases_of(layout)
        jobs = [("step", x) for x in names] + [("public", x) for x in PUBLIC if x in names]
        cases = [[kind, *single(kind, x)[0], str(root / kind / x)] for kind, x in jobs]
        (root / "cases.json").write_text(json.dumps(cases))
        script = [
            "-m",
            layout_case.__name__,
            json.dumps(sizes | {"device": "cpu"}),
            root / "cases.json",
        ]
        environment = user_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        command = [*ranks_command(ranks), *script]
        # After a crash, the cases that have no result fail.
        subprocess.run(command, check=False, cwd=ROOT / "tests", env=environment, timeout=600)
        return root

    return split


def each(names, refused=False):
    return [
        pytest.param(layout, name, marks=[pytest.mark.slow] * (layout in SLOW))
        for layout in LAYOUTS
        for name in cases_of(layout)
        if name in names and bool(refusal(name, layout)) == refused
    ]


@pytest.mark.parametrize(("layout", "name"), each(CASES))
def test_a_step_equals_the_single_ranks(layout, name, single, split):
    _, expected, alone = single("step", name)
    folder = split(layout) / "step" / name
    seen = torch.load(folder / "seen.pt")
    assert not isinstance(seen, str), seen
    assert_close(state_of(folder / "before"), state_of(alone / "before"), atol=0, rtol=0)
    assert_close(seen, expected, atol=1e-4, rtol=1e-4)
    assert expected["actor's gradient norm"] > 0.1
    assert_close(state_of(folder / "after"), state_of(alone / "after"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("layout", "name"), each(PUBLIC))
def test_the_public_functions_equal_the_single_ranks(layout, name, single, split):
    _, expected, alone = single("public", name)
    seen = torch.load((folder := split(layout) / "public" / name) / "seen.pt")
    assert not isinstance(seen, str), seen
    assert_close(seen, expected, atol=1e-4, rtol=1e-4)
    assert_close(state_of(folder / "after"), state_of(alone / "after"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("layout", "name"), each(CASES, refused=True))
def test_a_layout_that_the_release_lacks_names_one_that_has_it(layout, name, split):
    message = torch.load(split(layout) / "step" / name / "seen.pt")
    assert f"needs megatron-core {refusal(name, layout)} or later" in message
