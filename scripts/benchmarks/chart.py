"""The throughput table as bars."""

from __future__ import annotations

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.setting import Rows

_COLOURS = {"flamingo_data": "#e0457b", "decode-only": "#e3e3e3"}


def draw(rows: Rows, path: Path) -> None:
    sets, loaders = (list(dict.fromkeys(row[column] for row in rows)) for column in ("data", "loader"))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}):
        figure = Figure(figsize=(2.2 * len(sets) + 1.2, 0.5 + 0.3 * len(loaders)), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(sets), sharey=True, squeeze=False)[0], sets):
            own = [row for row in rows if row["data"] == name]
            colours = [_COLOURS.get(row["loader"], "#8a94a0") for row in own]
            bars = axes.barh(
                [loaders.index(row["loader"]) for row in own], [row["samples/s"] for row in own], color=colours
            )
            axes.bar_label(bars, [f"{row['speed-up']:.1f}x" if "speed-up" in row else "" for row in own], padding=2)
            axes.set(title=name, xlabel="samples/s", yticks=range(len(loaders)), yticklabels=loaders)
            axes.set_ylim(len(loaders) - 0.4, -0.6)
            axes.margins(x=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})
