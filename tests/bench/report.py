"""Writes the results as tables, JSON and plots."""

import json
import re
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from compare import Bench, Comparison


def write(bench: Bench, folder: Path) -> str:
    """Returns the tables, which are Markdown."""
    folder.mkdir(parents=True, exist_ok=True)
    kept = ("machine", "rounds", "seconds", "size_bytes", "comparisons", "targets", "skipped")
    results = {"version": 1} | {name: value for name, value in asdict(bench).items() if name in kept}
    (folder / "results.json").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    if bench.comparisons:
        _plot(bench.comparisons).savefig(folder / "plots.png", dpi=110)
    text = _tables(bench)
    (folder / "results.md").write_text(text, encoding="utf-8")
    return text


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else re.sub(r"\.$", "", f"{value:#.3g}")


def _cell(comparison: Comparison, contender: str, unit: str) -> str:
    figures = comparison.figures(contender, unit)
    if not figures:
        return ""
    least, most = _number(min(figures)), _number(max(figures))
    return _number(comparison.median(contender, unit)) + (f" ({least} to {most})" if least != most else "")


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _tables(bench: Bench) -> str:
    parts = ["".join(f"- {name}: {value}\n" for name, value in bench.machine.items())]
    parts.append(
        f"Each figure is the median of {bench.rounds} interleaved runs of {bench.seconds:g} s, with their range.\n"
    )
    for comparison in bench.comparisons:
        units = comparison.units()
        rows = [[name, *(_cell(comparison, name, unit) for unit in units)] for name in comparison.rounds]
        parts.append(_table([[comparison.title, *units], *rows]))
    if bench.targets:
        rows = [[it.claim, _number(it.figure), it.wanted, "met" if it.met else "MISSED"] for it in bench.targets]
        parts.append(_table([["Target", "Measured", "Wanted", "Outcome"], *rows]))
    parts += [f"skipped: {reason}\n" for reason in bench.skipped]
    return "\n".join(parts)


def _plot(comparisons: list[Comparison]) -> Figure:
    heights = [0.9 + 0.3 * len(comparison.rounds) for comparison in comparisons]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(comparisons), 1, height_ratios=heights)
    for index, comparison in enumerate(comparisons):
        axes, unit = figure.add_subplot(grid[index]), comparison.units()[0]
        names = [name for name in comparison.rounds if comparison.figures(name, unit)]
        for place, name in enumerate(names):
            figures, median = comparison.figures(name, unit), comparison.median(name, unit)
            colour = "#1f6fb2" if name.startswith("Forebay") else "#a9b0b8"
            axes.barh(place, median, xerr=[[median - min(figures)], [max(figures) - median]], color=colour)
            axes.annotate(_number(median), (max(figures), place), (4, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(names)), names)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_title(comparison.title, loc="left", fontsize=11)
        axes.set_xlabel(unit)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
