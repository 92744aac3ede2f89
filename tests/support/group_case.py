"""Drives two workers with a MoE model through Ray, and writes down what it saw.

As a script it takes a folder for `seen.pt` and a checkpoint, then a config file and overrides.
"""

import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from mcore_trainer.batch import Batch
from mcore_trainer.config import read_config
from mcore_trainer.rollout.interface import Sampling
from mcore_trainer.workers.cluster import ray_cluster

PROMPTS = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 1], [2, 2]]
SAMPLING = Sampling(3, stop_tokens=frozenset(range(0, 97, 3)))


def on_hosts(workers, function):
    import ray

    return ray.get([host.__ray_call__.remote(function) for host in workers._hosts])


def outcome(function, *args):
    try:
        function(*args)
    except BaseException as error:
        return type(error).__name__
    return "returned"


def setup(workers, out):
    def look(host):
        store = torch.distributed.distributed_c10d._get_default_store()
        return store.timeout.total_seconds(), pickle.dumps(host._worker._config)

    timeouts, configs = zip(*on_hosts(workers, look), strict=True)
    seen = {"timeouts": timeouts, "configs": configs, "mcore": "megatron.core" in sys.modules}
    return seen | {"commands": [x["Entrypoint"] for x in sys.modules["ray"]._private.state.jobs()]}


def cache(workers, out):
    held = []
    for workers._config.rollout.free_cache_engine in (False, True):
        workers.generate(PROMPTS, 1, SAMPLING)
        held.append(holds_cache(workers))
    return held


def holds_cache(workers):
    return any(
        on_hosts(workers, lambda x: x._worker._rollout._cache.tokens[0].untyped_storage().nbytes())
    )


def spy_on_routes(host):
    """Notes each sample's routes as the engine makes them, and as the learner takes them."""
    host.made, host.taken = [], []
    engine, learner = host._worker._rollout, host._worker.learners["actor"]
    generate, run = engine.generate, learner._run

    def noting_generate(prompts, n, *args):
        completions = generate(prompts, n, *args)
        pairs = zip([x for x in prompts for _ in range(n)], completions, strict=True)
        host.made += [([*prompt, *x.tokens], x.routes.tolist()) for prompt, x in pairs]
        return completions

    def noting_run(batch, *args, **kwargs):
        columns = (x.split(batch.lengths.tolist()) for x in (batch.tokens, batch.routes))
        host.taken += [(x.tolist(), y.tolist()) for x, y in zip(*columns, strict=True)]
        return run(batch, *args, **kwargs)

    engine.generate, learner._run = noting_generate, noting_run
    if module := sys.modules.get("mcore_trainer.workers.routes"):
        module._OBJECT_BYTES = 64  # A few samples in each.


def objects_owned(workers):
    def count(_):
        import ray

        return len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())

    return sum(on_hosts(workers, count))


def routes(workers, out):
    on_hosts(workers, spy_on_routes)
    before = objects_owned(workers)
    completions = workers.generate(PROMPTS, 3, SAMPLING, 1)
    batch = Batch.of([x for x in PROMPTS for _ in range(3)], completions)
    seen = {"on the driver": [batch.routes, *(x.routes for x in completions)]}
    workers.score(batch, "actor")
    for name in ("advantages", "weights"):
        batch.fields[name] = torch.ones_like(batch.fields["rollout_log_probs"])
    for rows in torch.randperm(len(batch)).split(8):
        workers.update(batch.select(rows), "actor")
    seen["objects"] = objects_owned(workers) - before
    del batch, completions
    deadline = time.monotonic() + 30
    while (left := objects_owned(workers) - before) > 0 and time.monotonic() < deadline:
        time.sleep(0.1)
    made, taken = zip(*on_hosts(workers, lambda x: (x.made, x.taken)), strict=True)
    return seen | {"objects left": left, "made": made, "taken": taken}


def without_routes(workers, out):
    before = objects_owned(workers)
    completions = workers.generate(PROMPTS, 3, SAMPLING, keep_routes=False)
    return [x.routes for x in completions], objects_owned(workers) - before


def one_rank_fails(workers, out):
    """The other rank is still at work when the first has long since raised."""

    def be_slow(host):
        generate = host._worker._rollout.generate
        host._worker._rollout.generate = lambda *args: [generate(*args), time.sleep(1)][0]

    if module := sys.modules.get("mcore_trainer.workers.calls"):
        module._GRACE_S = 0.1
    on_hosts(workers, be_slow)
    seen = [outcome(workers.generate, [[1], [10**6]], 1, SAMPLING), workers.in_step]
    return [*seen, holds_cache(workers), outcome(workers.save, out / "saved")]


def signals(workers, out):
    """A handler that returns, and then one that raises. The workers sleep meanwhile."""

    def interrupt(*_):
        raise GeneratorExit

    seen = []
    for handler, seconds in [(lambda *_: None, 1), (interrupt, 3)]:
        signal.signal(signal.SIGUSR1, handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        seen += [(outcome(workers.map, time.sleep, [seconds] * 2), getattr(workers, "in_step", 0))]
    workers._in_step = True  # The later cases need the workers.
    return seen


def one_rank_updates(workers, out):
    def fail_on_one(host):
        host._worker.advance_schedule = lambda _: 1 / torch.distributed.get_rank()

    on_hosts(workers, fail_on_one)
    seen = outcome(workers.advance_schedule, "actor"), workers.in_step
    workers._in_step = True
    return seen


def one_rank_hangs(workers, out):
    def fail_or_wait(host):
        rank = torch.distributed.get_rank()
        host._worker.generate = lambda *_: torch.distributed.barrier() if rank else 1 / 0

    on_hosts(workers, fail_or_wait)
    sys.modules["mcore_trainer.workers.group"]._PATIENCE_S = 0
    return outcome(workers.generate, PROMPTS, 1, SAMPLING), workers.in_step


def _main():
    out, file, seen = Path(sys.argv[1]), Path(sys.argv[2]), {}
    with ray_cluster() as cluster:
        from mcore_trainer.workers.group import WorkerGroup
        from mcore_trainer.workers.placement import Plan

        config = read_config(file, sys.argv[3:])
        workers = WorkerGroup(cluster, Plan.of(config), config)
        workers.start(10, file)
        cases = [setup, cache, routes, without_routes, one_rank_fails, signals, one_rank_updates]
        for case in [*cases, one_rank_hangs]:
            try:
                seen[case.__name__] = case(workers, out)
            except Exception as error:  # Only the tests of this case are to fail.
                seen[case.__name__] = repr(error)
    torch.save(seen, out / "seen.pt")


if __name__ == "__main__":
    _main()
