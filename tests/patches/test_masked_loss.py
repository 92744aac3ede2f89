"""A micro-batch with no unmasked token adds nothing to the gradient."""

import pytest
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch.testing import assert_close

from support.patches import assert_needed
from support.training import gradients, inputs, tiny_gpt

pytestmark = pytest.mark.mcore


def masked_sum(output, kept):
    mask = torch.arange(output.shape[1], device=output.device) < kept
    return (output.square().mean(-1) * mask).sum(), mask.sum().int(), {"kept": kept}


def schedule(model, batches, finish=masked_sum, **options):
    def step(batches, model):
        kept = next(batches)
        return model(*inputs(kept)), lambda output, **_: finish(output, kept)

    return get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=iter(batches),
        model=[model],
        num_microbatches=len(batches),
        seq_length=8,
        micro_batch_size=1,
        **options,
    )


def test_a_fully_masked_micro_batch():
    plain = tiny_gpt()
    (masked_sum(plain(*inputs(5)), 5)[0] / 5 / 2).backward()

    def run():
        model = tiny_gpt()
        assert schedule(model, [0, 5]) == [{"kept": 0}, {"kept": 5}]
        assert_close(gradients(model), gradients(plain))

    assert_needed("loss_fully_masked", run, AssertionError, "difference: nan")


def test_a_per_token_loss_keeps_the_true_count():
    model, counts = tiny_gpt(calculate_per_token_loss=True), []
    model.config.finalize_model_grads_func = lambda _, tokens, **__: counts.append(int(tokens))
    schedule(model, [0, 5])
    assert counts == [5]


def test_three_values_that_are_no_loss_stay_as_they_are():
    options = {"forward_only": True, "collect_non_loss_data": True}
    assert schedule(tiny_gpt(), [0], lambda _, kept: (7, kept, 9), **options) == [(7, 0, 9)]
