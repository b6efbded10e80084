"""An environment: find a number from 1 to 7 in three tries.

Play that ignores the hints wins 3 games in 7 at best. Play that follows them can win all.
"""

import re


class Environment:
    def __init__(self, ground_truth: str) -> None:
        self.secret = int(ground_truth)

    def step(self, message: str) -> tuple[str, float, bool]:
        """The model's message to an observation, a reward, and whether the game is over."""
        digit = re.search(r"\d", message)
        if not digit:
            return "Say a number.", 0.0, False
        guess = int(digit[0])
        if guess == self.secret:
            return "Right.", 1.0, True
        return f"{'More' if self.secret > guess else 'Less'} than {guess}.", 0.0, False
