"""`--plot`: speed against the size that a sweep varies most, with a line for each of the rest."""

from __future__ import annotations

import importlib.util
import io
import os
from collections import defaultdict
from collections.abc import Sequence

from gemmc.runtime.errors import Error
from gemmc.runtime.support.files import write_atomically
from gemmc.tools.profile.report.files import check_writable
from gemmc.tools.profile.report.screen import results_of, tensors_of
from gemmc.tools.profile.rows import Row

FORMATS = (".png", ".svg", ".pdf")
_AXES = ("m", "n", "k", "batch_count", "num_groups")
_MAX_LABELS = 16


def check_plot(path: str) -> None:
    if os.path.splitext(path)[1].lower() not in FORMATS:
        raise Error(f"--plot={path}: the name must end in one of {', '.join(FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib; `pip install 'gemmc[plot]'` adds it")
    check_writable(path)


def draw(rows: Sequence[Row], path: str, device: str) -> None:
    """Rows that were not timed have no speed, so a run without any shows arithmetic intensity."""
    from matplotlib.figure import Figure

    shown = [row for result in results_of(rows) for row in result if row and row.name]
    is_timed = any(row.gflops for row in shown)
    shown = [row for row in shown if row.gflops or not is_timed]
    counts = {axis: len({row.arguments.get(axis) for row in shown}) for axis in _AXES}
    axis = max(_AXES, key=counts.__getitem__)
    others = [name for name in _AXES if name != axis and counts[name] > 1]
    lines: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for row in shown:
        fixed = (f"{name}={row.arguments[name]}" for name in others)
        line = lines[" ".join([row.provider, tensors_of(row), *fixed])]
        x, y = int(row.arguments[axis]), row.gflops / 1e3 if is_timed else row.intensity
        line[x] = max(y, line.get(x, 0))

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    plot = figure.subplots()
    for label, points in lines.items():
        plot.plot(*zip(*sorted(points.items()), strict=True), marker="o", markersize=3, label=label)
    sizes = [x for points in lines.values() for x in points]
    if max(sizes) > 32 * min(sizes):
        plot.set_xscale("log", base=2)
        plot.xaxis.set_major_formatter("{x:g}")
    plot.set(xlabel=axis, ylabel="TFLOP/s" if is_timed else "FLOPs/Byte", ylim=(0, None))
    plot.set_title(device if is_timed else "Nothing was timed")
    plot.grid(alpha=0.3)
    if len(lines) <= _MAX_LABELS:
        plot.legend(fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format=path.rpartition(".")[2].lower(), dpi=150)
    write_atomically(path, image.getvalue())
