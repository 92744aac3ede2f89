"""Packing and splitting, on seeded random batches."""

import random
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from mcore_compat import Pack
from mcore_trainer.batch import Batch, join, reunite
from mcore_trainer.rollout.interface import Completion
from mcore_trainer.spans import balanced, last_of_each, runs_within, spans


@pytest.fixture(params=range(25))
def chance(request):
    return random.Random(request.param)


def sizes_from(chance, fewest=1):
    top = chance.choice([1, 3, 40])
    return [chance.randint(1, top) for _ in range(chance.randint(fewest, 20))]


def samples_from(chance):
    """Pairs of a prompt and its completion."""

    def tokens(count):
        return [chance.randrange(1000) for _ in range(count)]

    return [
        (tokens(chance.randint(1, 9)), Completion(tokens(size), [-x / 8 for x in tokens(size)]))
        for size in sizes_from(chance)
    ]


def batch_of(samples):
    return Batch.of(*zip(*samples, strict=True))


def unpacked(batch):
    responses = batch.response_lengths.tolist()
    sequences = batch.tokens.split(batch.lengths.tolist())
    log_probs = batch.fields["rollout_log_probs"].split(responses)
    return [
        (x[:-size].tolist(), Completion(x[-size:].tolist(), y.tolist()))
        for x, y, size in zip(sequences, log_probs, responses, strict=True)
    ]


def covered(runs, count):
    return [index for run in runs for index in range(count)[run]]


def test_any_choice_of_a_batch_holds_just_those_samples(chance):
    samples = samples_from(chance)
    batch = batch_of(samples)
    rows = chance.choices(range(len(samples)), k=chance.randint(1, 30))
    assert unpacked(batch) == samples
    assert unpacked(batch.select(torch.tensor(rows))) == [samples[row] for row in rows]
    responses = batch.tokens[last_of_each(batch.lengths, batch.response_lengths)]
    assert responses.tolist() == [token for _, x in samples for token in x.tokens]


def test_splitting_and_joining_loses_nothing(chance):
    batch = batch_of(samples_from(chance))
    lengths = batch.lengths.tolist()
    parts = [batch.select(run) for run in runs_within(lengths, 30)]
    assert torch.cat([part.tokens for part in parts]).equal(batch.tokens)
    assert_close(join([part.fields for part in parts]), batch.fields, atol=0, rtol=0)
    rows = batch.deal(chance.randint(1, 25))
    dealt = [batch.select(x).fields for x in rows]
    assert_close(reunite(dealt, rows, batch), batch.fields, atol=0, rtol=0)


def test_a_prompts_samples_stay_together_where_there_are_enough_prompts(chance):
    prompts = [[x] * chance.randint(1, 4) for x in range(12)]
    batch = batch_of([(x, Completion([7], [0.0])) for x in prompts for _ in range(3)])
    assert all(rows.view(-1, 3).diff().eq(1).all() for rows in batch.deal(3))
    assert all(len(rows) for rows in batch.deal(30))


def test_spans_are_ranges(chance):
    pairs = [(chance.randrange(50), size - 1) for size in sizes_from(chance)]
    expected = [x for start, count in pairs for x in range(start, start + count)]
    assert spans(*torch.tensor(pairs).T).tolist() == expected


def test_runs_fit_their_budget_and_are_full(chance):
    sizes, budget = sizes_from(chance, fewest=0), chance.randint(1, 60)
    most = chance.choice([None, 1, 3])
    runs = runs_within(sizes, budget, most)
    assert covered(runs, len(sizes)) == list(range(len(sizes)))
    for part in (sizes[run] for run in runs):
        assert 0 < len(part) <= (most or len(sizes))
        assert sum(part) <= budget or len(part) == 1
    for run, following in pairwise(runs):
        assert sum(sizes[run]) + sizes[following.start] > budget or len(sizes[run]) == most


def test_shares_are_balanced_and_empty_only_if_they_must_be(chance):
    sizes, count = sizes_from(chance), chance.randint(1, 12)
    shares = balanced(sizes, count)
    assert len(shares) == count
    assert sorted(x for share in shares for x in share) == list(range(len(sizes)))
    assert sum(map(bool, shares)) == min(count, len(sizes))
    loads = [sum(sizes[x] for x in share) for share in shares]
    assert max(loads) - min(loads) <= max(sizes)


def test_a_pack_keeps_its_sequences_apart(chance):
    sizes, multiple = sizes_from(chance), chance.choice([1, 2, 16])
    tokens = torch.arange(sum(sizes))
    pack = Pack.of(tokens, sizes, "cpu").aligned(multiple)
    lengths = pack.params.cu_seqlens_q.diff().tolist()
    assert lengths[: len(sizes)] == sizes
    assert len(pack.tokens) == sum(lengths) == -(-sum(sizes) // multiple) * multiple
    assert pack.tokens[: len(tokens)].equal(tokens)
    assert pack.positions.tolist() == [x for length in lengths for x in range(length)]
    assert pack.params.max_seqlen_q == max(lengths)
