"""Which layers each pipeline stage holds, from the config alone."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise, product
from typing import Any

from ..errors import InputError

FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"


def stage_layers(layers: int, stages: int, first: int | None, last: int | None) -> list[range]:
    """As in mcore, the stages that have no count of their own share the other layers evenly."""
    given = {index: count for index, count in {0: first, stages - 1: last}.items() if count}
    each = math.ceil((layers - sum(given.values())) / max(stages - len(given), 1))
    cuts = accumulate((given.get(index, each) for index in range(stages)), initial=0)
    return [range(*pair) for pair in pairwise(cuts)]


def check_stages(hf: Any, stages: int, first: int | None, last: int | None) -> None:
    """Refuse a split that parts a DSA layer from the layer whose indices it shares."""
    kinds = getattr(hf, "indexer_types", None) or ()
    if stages == 1 or "shared" not in kinds:
        return

    def works(split: list[range]) -> bool:
        is_whole = all(split) and split[-1].stop == len(kinds)
        return is_whole and all(kinds[stage.start] == "full" for stage in split)

    if works(stage_layers(len(kinds), stages, first, last)):
        return
    ends = product(range(1, len(kinds)), repeat=2)
    if splits := list(filter(works, (stage_layers(len(kinds), stages, *x) for x in ends))):
        best = min(splits, key=lambda split: sorted(map(len, split), reverse=True))
        advice = f"Set {FIRST}={len(best[0])} and {LAST}={len(best[-1])} in the transformer config"
        advice += " (actor_rollout_ref.actor.megatron.override_transformer_config)."
    else:
        advice = "No split into that many stages does so; use fewer."
    raise InputError(
        f"{hf.name_or_path}: its layers share DSA indices, so each of the {stages} pipeline stages "
        f"must start at a layer that has an indexer. {advice}"
    )
