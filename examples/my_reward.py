"""A custom scorer. Use it with reward.custom_reward_function.path=examples/my_reward.py"""

from typing import Any


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None
) -> dict[str, float]:
    """Return the reward as `score`. The other keys become metrics, and GDPO can use them."""
    is_right = str(ground_truth).lower() in solution_str.lower()
    is_brief = len(solution_str) <= 40
    score = float(is_right)
    if is_brief:
        score += 0.2
    return {"score": score, "acc": is_right, "brief": is_brief}
