"""One worker's rollout and update on fixed inputs, which every parallel layout must agree on.

As a script under torchrun, it takes a layout and then a JSON file of cases, and runs each.
"""

import json
import sys
from pathlib import Path

import torch

import mcore_trainer

if __name__ == "__main__":
    mcore_trainer.initialize(**json.loads(sys.argv[1]))

import mcore_compat
from mcore_compat.collectives import from_each
from mcore_trainer.batch import Batch, reunite
from mcore_trainer.config import read_config
from mcore_trainer.errors import InputError
from mcore_trainer.rollout.interface import Sampling
from mcore_trainer.workers.worker import Worker

ACTOR = "actor_rollout_ref.actor"
PROMPT_LENGTHS = [5, 1, 19, 8, 3]
SETTINGS = [
    "data.train_files=unused",
    "data.max_prompt_length=19",
    "data.max_response_length=9",
    f"{ACTOR}.megatron.dtype=float32",
    f"{ACTOR}.entropy_coeff=0.1",
    "actor_rollout_ref.rollout.max_num_batched_tokens=20",
    "actor_rollout_ref.rollout.temperature=0.8",
    # Adam's first moment is then the gradient itself, and shows in a checkpoint.
    *(f"{x}.optim.{y}" for x in (ACTOR, "critic") for y in ("betas=[0,0.9]", "clip_grad=0")),
    *(f"{x}.ppo_max_token_len_per_gpu=33" for x in (ACTOR, "critic")),
]


def worker_of(model, *overrides):
    settings = [*SETTINGS, f"actor_rollout_ref.model.path={model}", *overrides]
    return Worker(read_config(None, [*settings, "reward.custom_reward_function.path=x"]), 10)


def dealt(worker, method, call, item_count):
    """The first share gets all but one of the items, so the ranks' loads differ."""
    place, items = worker.places()[method], list(range(item_count))
    places = from_each(place, world := mcore_compat.process_groups().world)
    count = sum(x.answers for x in places)
    shares = [items] if count == 1 else [items[:-1], items[-1:], *[[]] * (count - 2)]
    answers = zip(places, from_each(call(shares[place.share]), world), strict=True)
    by_share = {x.share: answer for x, answer in answers if x.answers}
    return [torch.tensor(x).long() for x in shares], [by_share[x] for x in range(count)]


def rollout(worker):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(97, [n], generator=generator).tolist() for n in PROMPT_LENGTHS]
    greedy = Sampling(9, 0.0, stop_tokens=frozenset(range(0, 97, 9)))
    _, made = dealt(
        worker,
        "generate",
        lambda rows: worker.generate([prompts[x] for x in rows], 1, greedy),
        len(prompts),
    )
    batch = Batch.of(prompts, [x for share in made for x in share])
    for name in ("advantages", "returns", "values", "weights"):
        batch.fields[name] = torch.randn(int(batch.response_lengths.sum()), generator=generator) / 4
    batch.fields["weights"][-batch.response_lengths[-1] :] = 0  # All of one rank's tokens.
    return batch


def _on_shares(worker, method, batch, role):
    def call(rows):
        return getattr(worker, method)(batch.select(torch.tensor(rows).long()), role)

    return dealt(worker, method, call, len(batch))


def score(worker, batch, role):
    rows, answers = _on_shares(worker, "score", batch, role)
    return reunite(answers, rows, batch)


def update(worker, batch, role):
    return _on_shares(worker, "update", batch, role)[1][0][1]["grad_norm"]


def step(model, overrides, start, out):
    """From the checkpoint `start`, if any, to one in `out`, with what was seen on the way."""
    worker = worker_of(model, *overrides)
    if start:
        worker.load(Path(start))
    worker.save(Path(out, "before"))
    batch = rollout(worker)
    seen = {"tokens": batch.tokens, "routes": batch.routes, **batch.fields}
    for role in worker.learners:
        seen |= score(worker, batch, role)
        seen[f"{role}'s gradient norm"] = torch.tensor(update(worker, batch, role))
    worker.save(Path(out, "after"))
    return seen


def public(model, overrides, start, out):
    """The same through the public functions. Two backward passes, then a plain gradient step."""
    loaded = mcore_trainer.load_model(model)
    generator = torch.Generator().manual_seed(0)
    sequences = [torch.randint(97, [n], generator=generator) for n in PROMPT_LENGTHS]
    scores = []
    for pack in (sequences[:3], sequences[3:]):
        scores.append(torch.cat(mcore_trainer.log_probs(loaded, pack)))
        scores[-1].mean().backward()
    for weight in loaded.parameters():
        if weight.grad is not None:
            weight.data -= weight.grad
    mcore_trainer.save_model(loaded, Path(out, "after"))
    return {"log_probs": torch.cat(scores).detach().cpu()}


def _main():
    for kind, *case in json.loads(Path(sys.argv[2]).read_text()):
        try:
            seen = globals()[kind](*case)
        except InputError as error:
            seen = str(error)
        if torch.distributed.get_rank() == 0:
            Path(case[-1]).mkdir(parents=True, exist_ok=True)
            torch.save(seen, Path(case[-1], "seen.pt"))


if __name__ == "__main__":
    _main()
