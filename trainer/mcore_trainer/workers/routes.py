"""Keeps a MoE rollout's routes in Ray's object store, so that the driver sees only references.

Ray frees them when the last completion or batch that refers to them is gone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import ray
import torch

from ..batch import Batch, StoredCompletion, StoredRoutes
from ..rollout.interface import Completion
from ..spans import runs_within

# Each object costs Ray some messages, and a rank fetches whole objects for the samples it needs.
_OBJECT_BYTES = 8 * 2**20


def store_routes(completions: Sequence[Completion]) -> Sequence[Completion]:
    """The same completions, with references in place of their routes."""
    routes = [x.routes for x in completions if x.routes is not None]
    if not routes:
        return completions
    stored = []
    for run in runs_within([x.nbytes for x in routes], _OBJECT_BYTES):
        reference = ray.put(np.concatenate(routes[run]))
        ends = np.cumsum([len(x) for x in routes[run]]).tolist()
        stored += [StoredRoutes(reference, start, end) for start, end in pairwise([0, *ends])]
    return [
        StoredCompletion(**vars(replace(completion, routes=None)), stored_routes=place)
        for completion, place in zip(completions, stored, strict=True)
    ]


def fetch_routes(batch: Batch) -> Batch:
    """The same batch, with its routes as a tensor."""
    if not batch.stored_routes:
        return batch
    references = list({x.reference for x in batch.stored_routes})
    arrays = dict(zip(references, ray.get(references), strict=True))
    routes = np.concatenate([arrays[x.reference][x.start : x.end] for x in batch.stored_routes])
    return replace(batch, routes=torch.from_numpy(routes), stored_routes=[])
