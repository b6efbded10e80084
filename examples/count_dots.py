"""Pictures of a few dots, drawn on the spot."""

import random
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "black", "orange", "purple")


class Dots:
    def __init__(self, data_files: list[str], **_: Any) -> None:
        self.split = data_files[0]

    def __len__(self) -> int:
        return 96 if self.split == "train" else 32

    def __getitem__(self, index: int) -> dict[str, Any]:
        lots, count = random.Random(f"{self.split} {index}"), 1 + index % 4
        image = Image.new("RGB", (240, 240), "white")
        for cell in lots.sample(range(9), count):
            centre = [80 * place + lots.randint(30, 50) for place in divmod(cell, 3)]
            ImageDraw.Draw(image).circle(centre, 22, lots.choice(COLOURS))
        return {
            "prompt": "<image>How many dots are in the picture?",
            "images": [image],
            "data_source": "arithmetic",  # the answer must end by itself, with the right number
            "reward_model": {"ground_truth": str(count)},
        }
