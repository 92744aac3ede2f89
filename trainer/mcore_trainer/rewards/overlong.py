"""DAPO's penalty for responses that run into the last tokens allowed."""

from __future__ import annotations

from ..config.schema import Reward
from .process import Result


def with_reward(result: Result, length: int, config: Reward) -> Result:
    """Adds `reward`, which is what training maximises: the score, less any penalty."""
    buffer, limit = config.reward_kwargs.overlong_buffer_cfg, config.reward_kwargs.max_resp_len
    if not (buffer.enable and buffer.len and limit):
        return result | {"reward": result["score"]}
    penalty = buffer.penalty_factor * max(length - (limit - buffer.len), 0) / buffer.len
    logged = {"overlong_reward": -penalty, "overlong": float(penalty > 0)} if buffer.log else {}
    return result | logged | {"reward": result["score"] - penalty}
