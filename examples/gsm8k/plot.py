"""Draws a run's reward and its test scores. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

CURVES = {
    "critic/score/mean": ("Reward of the training batch", 0, "-"),
    "val-core/openai/gsm8k/acc/mean@1": ("Right on the test set", 0, "o-"),
    "val-aux/openai/gsm8k/format/mean@1": ("Marked with #### on the test set", 1, "o-"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("metrics", type=Path, help="a run's metrics.jsonl")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.metrics.read_text().splitlines()]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, width_ratios=[3, 2])
    for number, (name, (label, panel, style)) in enumerate(CURVES.items()):
        steps, values = zip(
            *((x["training/global_step"], x[name]) for x in rows if name in x), strict=True
        )
        panels[panel].plot(steps, values, style, color=f"C{number}", label=label, linewidth=1.2)
    for axes in panels:
        axes.set(xlabel="Step", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
