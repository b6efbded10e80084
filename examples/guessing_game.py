"""An environment: find a number from 1 to 9 in three tries. Each miss earns a narrower hint.

Play that ignores the hints wins 1 game in 3 at best. Play that follows them wins all.
"""

import re


class Environment:
    def __init__(self, ground_truth: str) -> None:
        self.secret = int(ground_truth)
        self.misses = 0

    def step(self, message: str) -> tuple[str, float, bool]:
        """Answer the model's message with an observation, a reward, and whether it is done."""
        if re.findall(r"\d+", message) == [str(self.secret)]:
            return "Yes.", 1.0, True
        self.misses += 1
        if self.misses == 1:
            low = (self.secret - 1) // 3 * 3 + 1
            return f"No, {low} to {low + 2}.", 0.0, False
        return f"No, one above {self.secret - 1}.", 0.0, False
