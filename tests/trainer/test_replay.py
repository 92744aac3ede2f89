"""A MoE rollout records its routing, and the learner follows it."""

import pytest
import torch
from torch.testing import assert_close

from mcore_trainer import load_model
from mcore_trainer.batch import Batch
from mcore_trainer.models.scoring import Scoring
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling
from support.models import available, oracle, random_sequences

pytestmark = pytest.mark.mcore


def rolled_out(model):
    """Each sample comes from pages that it shared with another at first."""
    prompts = [x.tolist() for x in random_sequences(1, 21, 6)]
    completions = Engine(model, max_length=48).generate(prompts, 2, Sampling(20))
    return Batch.of([x for x in prompts for _ in range(2)], completions)


def log_probs(model, batch, routes):
    scoring = Scoring.of(model, batch.tokens, batch.lengths, batch.response_lengths, routes)
    return scoring.log_probs(model, scoring.forward(model), 1.0)[0]


def test_the_recorded_experts_are_those_of_transformers(checkpoint):
    batch, reference = (
        rolled_out(load_model(checkpoint("qwen3_moe"))),
        oracle(checkpoint("qwen3_moe")),
    )
    lengths = batch.lengths.tolist()
    for tokens, routes in zip(
        batch.tokens.split(lengths), batch.routes.split(lengths), strict=True
    ):
        logits = reference(tokens[None, :-1], output_router_logits=True).router_logits
        assert torch.stack(logits, dim=1).topk(2).indices.equal(routes[:-1].long())


@pytest.mark.parametrize("name", available("qwen3_moe", "mla_moe", "qwen3_next"))
def test_the_learner_takes_them_even_where_it_would_choose_others(name, checkpoint, dtype):
    model = load_model(checkpoint(name), dtype)
    batch, taken = rolled_out(model).select(torch.tensor([1, 2, 5])), []
    for layer in model.decoder.layers:
        if router := getattr(layer.mlp, "router", None):
            router.weight.data.neg_()
            router.register_forward_hook(lambda _, __, output: taken.append(output[1].cpu()))
    log_probs(model, batch, batch.routes)
    replayed = torch.stack(taken, dim=1)
    assert replayed.equal(torch.zeros_like(replayed).scatter(2, batch.routes.long(), True))
    taken.clear()
    log_probs(model, batch, None)
    assert not torch.stack(taken, dim=1).equal(replayed)


def test_a_recomputed_layer_finds_its_own_packs_routes(checkpoint):
    def gradients(**fields):
        model = load_model(checkpoint("qwen3_moe"), **fields)
        sum(log_probs(model, batch, x).sum() for x in routes).backward()
        return [x.grad for x in model.parameters()]

    batch = rolled_out(load_model(checkpoint("qwen3_moe")))
    routes = [batch.routes, (batch.routes + 1) % 4]
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform"}
    assert_close(gradients(**recompute, recompute_num_layers=1), gradients(), atol=1e-4, rtol=1e-4)
