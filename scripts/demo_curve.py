"""Draw docs/demo.svg from runs of the demo: `python -m scripts.demo_curve RUN [RUN ...]`."""

import sys
from dataclasses import replace
from pathlib import Path

from picoverl.cli.report import Run, chart

if __name__ == "__main__":
    runs = [Run.read(Path(folder), "") for folder in sys.argv[1:]]
    runs = [replace(run, name=f"seed {run.settings['trainer.seed']}") for run in runs]
    svg = chart("Accuracy on 128 unseen problems", r"val-core/(.*)/reward/mean@1", runs)
    assert svg, "these runs have no validation"
    Path("docs/demo.svg").write_bytes(svg)
