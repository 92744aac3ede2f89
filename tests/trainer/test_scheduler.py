"""The scheduler against a cache of plain lists, and the helpers that split batches."""

import random

import pytest

from mcore_trainer.rollout.scheduler import Sample, Scheduler, state_slots


@pytest.mark.parametrize("seed", range(200))
def test_every_sequence_reads_back_its_own_tokens(seed):
    rng = random.Random(seed)
    size, rows, limit, n = (rng.randint(1, top) for top in (5, 6, 20, 8))
    prompts = [[rng.randrange(10**9) for _ in range(rng.randint(1, 15))] for _ in range(6)]
    groups = [[Sample(prompt, limit) for _ in range(n)] for prompt in prompts]
    pages = (15 + limit) // size + 3 + rng.choice([0, 3, 500])
    scheduler = Scheduler(groups, pages, size, rows, steps=rng.randint(1, 6))
    cache, finished = [[None] * size for _ in range(pages)], []
    states = [[None] for _ in range(state_slots(rows))]
    while not scheduler.done:
        round_ = scheduler.plan()
        assert 0 < len(round_.rows) <= rows
        for tokens, held, slot in round_.prefills:
            states[slot] = tokens.copy()
            for position, token in enumerate(tokens):
                cache[held[position // size]][position % size] = token
        for target, page in [(target, cache[source].copy()) for source, target in round_.copies]:
            cache[target] = page
        for target, state in [(to, states[source].copy()) for source, to in round_.state_copies]:
            states[target] = state
        active = list(round_.rows)
        for _ in range(rng.choice([round_.steps, rng.randint(1, round_.steps)])):
            for sample in active:
                assert 0 not in (*sample.pages, sample.state)
                states[sample.state] = [
                    *(states[sample.state] if sample.cached else ()),
                    sample.last_token,
                ]
                cache[sample.pages[sample.cached // size]][sample.cached % size] = sample.last_token
            for sample in active:
                read = [token for page in sample.pages for token in cache[page]]
                assert read[: sample.cached + 1] == states[sample.state] == sample.tokens
                sample.completion.tokens.append(rng.randrange(10**9))
            active = [x for x in active if x.remaining and x.last_token > 10**8]
        for sample in [x for x in round_.rows if x not in active]:
            scheduler.finish(sample)
            finished.append(sample)
    assert len(finished) == len(set(finished)) == 6 * n


@pytest.mark.parametrize(
    ("pages", "rows", "steps"),
    [(999, 2, 32), (999, 1, 2), (8, 2, 8), (4, 2, 2)],
    ids=["free", "queue", "tight", "tighter"],
)
def test_rounds_are_long_only_while_that_holds_nothing_up(pages, rows, steps):
    scheduler = Scheduler([[Sample([1, 2], 110)] for _ in range(2)], pages, 4, rows, steps=2)
    assert scheduler.plan().steps == steps


def test_a_waiting_sequence_takes_a_finished_ones_row():
    samples = [Sample([1, 2], 50) for _ in range(3)]
    scheduler = Scheduler([[x] for x in samples], pages=99, page_size=4, rows=2, steps=1)
    assert scheduler.plan().rows == samples[:2]
    scheduler.finish(samples[0])
    assert scheduler.plan().rows == samples[1:]
