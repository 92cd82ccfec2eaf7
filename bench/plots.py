"""Draws our ratio to cuBLAS against M for the real layers, with a panel for each model.

python -m bench layers --json layers.json
python -m bench.plots layers.json layers.svg
"""

from __future__ import annotations

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench.suites import LAYERS

# For each layer's N and K, the ratio at each M.
Ratios = dict[tuple[int, int], dict[int, float]]

_COLUMNS = 2
# Text stays text, and the file is the same from run to run.
_SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "gemmc", "font.size": 8}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.plots",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("inputs", nargs="+", type=Path, help="a later row replaces an earlier one")
    parser.add_argument("output", type=Path, help="an SVG file")
    options = parser.parse_args()
    if options.output.suffix != ".svg":
        parser.error(f"the last file is the output, and must end in .svg; found {options.output}")
    ratios: Ratios = defaultdict(dict)
    for path in options.inputs:
        try:
            for row in json.loads(path.read_bytes()):
                if row["suite"] == "layers":
                    times = row["sustained"]
                    ratios[row["n"], row["k"]][row["m"]] = times["peer_us"] / times["ours_us"]
        except (OSError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            raise SystemExit(f"error: {path} is not what `--json` writes: {error!r}") from None
    draw(ratios, options.output)


def draw(ratios: Ratios, path: Path) -> None:
    models = {
        model: measured
        for model, layers in LAYERS.items()
        if (measured := {layer: ratios[layer] for layer in layers if layer in ratios})
    }
    if not models:
        raise SystemExit("error: there is no row of the layers suite")
    rows = math.ceil(len(models) / _COLUMNS)
    with matplotlib.rc_context(_SVG):
        figure = Figure(figsize=(10, 2.6 * rows), layout="constrained")
        for index, (model, layers) in enumerate(models.items(), 1):
            _panel(figure.add_subplot(rows, _COLUMNS, index), model, layers)
        figure.supylabel("cuBLAS's time over ours")
        figure.savefig(path, metadata={"Date": None})


def _panel(plot: Any, model: str, layers: Ratios) -> None:
    """On a logarithmic scale a loss looks as large as the gain that would undo it."""
    for (n, k), points in layers.items():
        sweep = zip(*sorted(points.items()), strict=True)
        plot.plot(*sweep, linewidth=1.2, marker="." * (len(points) == 1), label=f"{n}x{k}")
    ratios = [ratio for points in layers.values() for ratio in points.values()]
    low, high = min(0.9, *ratios) / 1.03, max(1.1, *ratios) * 1.03
    plot.axhspan(low, 1, color="red", alpha=0.07, linewidth=0)
    plot.axhline(1, color="black", linewidth=0.6)
    plot.set_xscale("log", base=4)
    plot.set_yscale("log")
    ticks = (0.25, 0.5, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 5, 8)
    plot.set_yticks([tick for tick in ticks if high < 3 * low or tick not in (0.8, 0.9, 1.1, 1.25)])
    plot.set(title=model, xlabel="M", ylim=(low, high))
    plot.minorticks_off()
    for axis in (plot.xaxis, plot.yaxis):
        axis.set_major_formatter("{x:g}")
    plot.legend(
        title="N x K", fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
    )


if __name__ == "__main__":
    main()
