"""Attainment and latencies against rate, one line for each result."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from common.machine.errors import StartupError
from kvrelay_cli.bench.goodput import ATTAINMENT_PERCENT
from kvrelay_cli.bench.results import Result
from kvrelay_cli.bench.summary import Spread, Summary

MARKERS = "osD^vP"


def draw(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(13, 4.4 + 0.2 * len(results)), layout="constrained")
    attainment, ttft, itl = figure.subplots(1, 3, sharex=True)
    targets = {result.settings.targets for result in results}

    attainment.set(title="Requests that met both targets", ylabel="%", ylim=(-3, 103))
    lines = _panel(attainment, results, lambda run: run.attainment * 100, {ATTAINMENT_PERCENT})
    ttft.set(title="First token, p90 of requests", ylabel="ms")
    _panel(ttft, results, lambda run: _p90(run.ttft_ms), {t.ttft_ms for t in targets})
    itl.set(title="A request's p99 token gap, p90 of requests", ylabel="ms")
    _panel(itl, results, lambda run: _p90(run.request_p99_itl_ms), {t.itl_ms for t in targets})
    for axes in (ttft, itl):
        _log_scale(axes)
    attainment.set_xlim(left=0)

    # A dollar sign would start a formula.
    labels = [f"{r.label}: goodput {r.goodput}".replace("$", r"\$") for r in results]
    lines.append(Line2D([], [], color="grey", linestyle="--", linewidth=1))
    labels.append("target")
    if any(run.stopped_early for result in results for run in result.runs):
        lines.append(Line2D([], [], color="grey", linestyle="", marker="o", fillstyle="none"))
        labels.append("stopped early: partial figures")
    figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}; change --plot") from None


def _panel(
    axes: Axes, results: list[Result], value: Callable[[Summary], float], targets: set[float]
) -> list[Line2D]:
    lines = []
    for index, result in enumerate(results):
        runs = sorted(result.runs, key=lambda run: run.request_rate)
        color, marker = f"C{index}", MARKERS[index % len(MARKERS)]
        rates, values = [run.request_rate for run in runs], [value(run) for run in runs]
        lines += axes.plot(rates, values, color=color, marker=marker)
        for run, x, y in zip(runs, rates, values, strict=True):
            if run.stopped_early:
                axes.plot(x, y, color=color, marker=marker, markerfacecolor="white")
    for target in targets:
        axes.axhline(target, color="grey", linestyle="--", linewidth=1)
    axes.set_xlabel("offered requests per second")
    axes.grid(alpha=0.25)
    return lines


def _log_scale(axes: Axes) -> None:
    shown = [y for line in axes.lines for y in np.asarray(line.get_ydata()) if y > 0]
    low, high = min(shown) / 1.6, max(shown) * 1.6
    axes.set(yscale="log", ylim=(low, high))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 2000 else (1,)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _p90(ms: Spread | None) -> float:
    return math.nan if ms is None else ms.p90
