def compute_score(solution_str, **_):
    return len(set(solution_str)) / 3
