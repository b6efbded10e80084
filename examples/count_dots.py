"""A data set of images with a few dots, each drawn when it is asked for."""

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
        rng = random.Random(f"{self.split} {index}")
        count = 1 + index % 4
        image = Image.new("RGB", (240, 240), "white")
        for cell in rng.sample(range(9), count):
            centre = [80 * place + rng.randint(30, 50) for place in divmod(cell, 3)]
            ImageDraw.Draw(image).circle(centre, 22, rng.choice(COLOURS))
        return {
            "prompt": "<image>How many dots are in the picture?",
            "images": [image],
            "data_source": "arithmetic",  # the answer must end by itself, with the right number
            "reward_model": {"ground_truth": str(count)},
        }
