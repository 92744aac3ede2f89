"""The standard step's reward. Each reward process imports this file, so it imports little."""

import zlib


def compute_score(solution_str: str, **_: object) -> float:
    """Arbitrary, but different within a group, so that advantages are not zero."""
    return zlib.crc32(solution_str.encode()) / 2**32
