"""Without labels, a model with multi-token prediction acts as the same model without it."""

import pytest
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch.testing import assert_close

from mcore_compat import has_te
from support.layouts import packed_params
from support.patches import assert_needed, release_in
from support.training import gradients, inputs, tiny_gpt, wrapped

pytestmark = pytest.mark.mcore

MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.5}
TIED = {"share_embeddings_and_output_weights": True}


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


def test_overlapped_communication_trains_alike():
    def train(**overlap):
        model = wrapped(tiny_gpt(**MTP), use_distributed_optimizer=True, bucket_size=100, **overlap)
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
        ({"freeze_base_model_for_mtp": True}, ">=0.20"),
        ({"mtp_kl_loss_weight": 0.5}, ">=0.21"),
    ],
)
def test_a_config_that_asks_for_the_loss_gets_it(choice, releases):
    if not release_in(releases):
        pytest.skip(f"needs megatron-core {releases}")
    _, found = result(tiny_gpt(**MTP, **choice))
    assert found["mtp.layers.1.eh_proj.weight"].any()
