"""Without labels, a model with multi-token prediction acts as the same model without it."""

import inspect
import textwrap
from functools import partial

import pytest
from megatron.core.models.gpt import GPTModel, gpt_model
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch.testing import assert_close

from mcore_compat import has_te
from mcore_patches.fixes import PATCHES
from support.layouts import packed_params
from support.patches import assert_needed, release_in, replaced_first, skipping
from support.training import gradients, inputs, tiny_gpt, tiny_hybrid, wrapped

pytestmark = pytest.mark.mcore

MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.5}
WITHOUT_LABELS = ",".join(x.name for x in PATCHES if x.name.startswith("mtp_unasked"))
TIED = {"share_embeddings_and_output_weights": True}
since_19 = pytest.mark.skipif(release_in("<0.19"), reason="needs megatron-core 0.19")
MODELS = [tiny_gpt, pytest.param(tiny_hybrid, marks=since_19)]


def result(model, **options):
    output = model(*inputs(), **options)
    output.square().mean().backward()
    return output, gradients(model)


def assert_same_as_without_mtp(model_options=None, fields=MTP, **options):
    model, plain = tiny_gpt(0, model_options, **fields), tiny_gpt(1, model_options)
    assert plain.load_state_dict(model.state_dict(), strict=False).missing_keys == []
    (logits, found), (expected_logits, expected) = (result(x, **options) for x in (model, plain))
    assert_close(logits, expected_logits)
    assert_close({name: found.pop(name) for name in expected}, expected, msg="another gradient")
    assert not any(x.any() for x in found.values())


@pytest.mark.skipif(has_te(), reason="needs Transformer Engine to be absent")
def test_the_layers_can_be_built():
    assert_needed("mtp_without_te", lambda: tiny_gpt(**MTP), TypeError, "isinstance")


def test_no_labels_give_logits():
    errors, message = (AssertionError, AttributeError), "labels should not be None|'clone'"
    assert_needed("mtp_without_labels", assert_same_as_without_mtp, errors, message)


def test_no_labels_give_no_loss():
    assert_needed(
        "mtp_unasked_loss", assert_same_as_without_mtp, AssertionError, "another gradient"
    )


def test_tied_weights_without_labels():
    assert_same_as_without_mtp(TIED)


def test_a_pack_without_labels():
    assert_same_as_without_mtp(packed_seq_params=packed_params([3, 5])[0])


def test_zero_layers_without_labels():
    assert_same_as_without_mtp(fields={"mtp_num_layers": 0})


def test_labels_still_train_the_layers_after_a_call_without():
    model = tiny_gpt(**MTP)
    model(*inputs())
    found = result(model, labels=inputs(1)[0])
    assert_close(found, result(tiny_gpt(**MTP), labels=inputs(1)[0]))
    assert found[1]["mtp.layers.1.eh_proj.weight"].any()


def test_a_last_stage_finds_its_tied_weight():
    whole = tiny_gpt(0, TIED, **MTP)
    last = tiny_gpt(1, TIED | {"pre_process": False}, **MTP)
    last.load_state_dict(whole.state_dict(), strict=False)  # Its own output weight is unused.
    last.set_input_tensor(whole.embedding(*inputs()[:2]))
    assert_close(last(*inputs()), whole(*inputs()))


@pytest.mark.parametrize("build", MODELS)
def test_overlapped_communication_trains_alike(build):
    def train(**overlap):
        model = wrapped(build(**MTP), use_distributed_optimizer=True, bucket_size=100, **overlap)
        config = OptimizerConfig(lr=0.01, use_distributed_optimizer=True, clip_grad=0.0)
        optimizer = get_megatron_optimizer(config, [model])
        for _ in range(3):
            model.zero_grad_buffer()
            logits = model(*inputs())
            logits.square().mean().backward()
            model.finish_grad_sync()
            optimizer.step()
        return logits

    assert_close(train(overlap_grad_reduce=True, overlap_param_gather=True), train())


@pytest.mark.parametrize(
    ("choice", "releases"),
    [
        ({"mtp_detach_heads": True}, ">=0.19"),
        ({"mtp_grad_scale_func": lambda: 1.0}, ">=0.19"),
        ({"freeze_base_model_for_mtp": True}, ">=0.20"),
        ({"mtp_kl_loss_weight": 0.5}, ">=0.21"),
    ],
)
def test_a_config_that_asks_for_the_loss_gets_it(choice, releases):
    if not release_in(releases):
        pytest.skip(f"needs megatron-core {releases}")
    _, found = result(tiny_gpt(**MTP, **choice))
    assert found["mtp.layers.1.eh_proj.weight"].any()


def assert_trains_as_without_patches(build, **options):
    found = result(build(**MTP), **options)
    with skipping(WITHOUT_LABELS):
        assert_close(found, result(build(**MTP), **options))
    assert found[1]["mtp.layers.0.eh_proj.weight"].any()


@since_19
@pytest.mark.parametrize("build", MODELS)
def test_a_loss_mask_asks_for_the_loss_as_in_nemo_rl(build):
    assert_trains_as_without_patches(build, loss_mask=(inputs()[1] > 2).float())


@since_19
def test_a_hybrid_without_labels_gets_no_loss():
    def run():
        found = result(tiny_hybrid(**MTP))
        weightless = tiny_hybrid(**MTP | {"mtp_loss_scaling_factor": 0.0})
        assert_close(found, result(weightless), msg="another gradient")

    run()
    assert_needed("mtp_unasked_loss_hybrid", run, AssertionError, "another gradient")


@pytest.mark.skipif(release_in("<0.20"), reason="needs megatron-core 0.20")
def test_a_hybrid_that_is_told_to_compute_the_loss_does():
    assert_trains_as_without_patches(tiny_hybrid, compute_mtp_loss=True)


def fork_of_postprocess(first_line):
    """mcore's method with a new keyword, `mtp_kwargs`, and one more line at its start."""
    source = textwrap.dedent(inspect.getsource(GPTModel._postprocess))
    head, body = source.split("\n):\n", 1)
    found = {}
    exec(f"{head} mtp_kwargs=None):\n    {first_line}\n{body}", vars(gpt_model), found)
    return found["_postprocess"]


@pytest.mark.skipif(not release_in(">=0.14,<0.17"), reason="needs megatron-core 0.14 to 0.16")
@pytest.mark.parametrize("caller", ["slime", "labels from the input", "verl's wrapper"])
def test_a_mended_method_keeps_its_loss(caller):
    labels, stock = inputs()[0], inspect.unwrap(GPTModel._postprocess)
    expected = result(tiny_gpt(**MTP), labels=labels)
    method, options = {
        "slime": (fork_of_postprocess("labels = mtp_kwargs['mtp_labels']"), {}),
        "labels from the input": (fork_of_postprocess("if labels is None: labels = input_ids"), {}),
        "verl's wrapper": (lambda *args, **kwargs: stock(*args, **kwargs), {"labels": labels}),
    }[caller]
    with replaced_first(GPTModel, "_postprocess", method):
        model = tiny_gpt(**MTP)
        if caller == "slime":
            model._postprocess = partial(model._postprocess, mtp_kwargs={"mtp_labels": labels})
        assert_close(result(model, **options), expected)
