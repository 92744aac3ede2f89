"""The demo's reward. Guessing, or giving the same answer to everything, scores about 0.1."""


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, object]
) -> dict[str, float]:
    """The share of places that hold the right digit; `acc` asks for all of them."""
    right = sum(a == b for a, b in zip(solution_str, ground_truth, strict=False))
    return {"score": right / len(ground_truth), "acc": float(solution_str == ground_truth)}
