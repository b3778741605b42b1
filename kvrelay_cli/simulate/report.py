"""A simulation's results, as a table, as JSON and as a plot."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvrelay_cli.bench.settings import Targets
from kvrelay_cli.simulate.search import Split

FORMAT_VERSION = 1
# A run shorter than this many targets for the first token hides much of a growing queue.
_SHORT_RUN_TARGETS = 10
_MISSES = {"slow_first_token": "first token", "slow_token_gap": "gaps"}

_ROW = "{:>7}  {:>6}  {:>14}  {:>15}  {:>11}  {:>14}  {:>14}  {}"
HEADER = _ROW.format(
    *("prefill", "decode", "goodput, req/s", "first token p90", "p99 gap p90"),
    *("prompts helped", "streams helped", "limited by"),
)


def row(split: Split) -> str:
    best, failure = split.best_run, split.first_failure
    limit = _MISSES[max(failure.misses, key=failure.misses.__getitem__)] if failure else "nothing"
    figures = ["none", "", "", "", ""]
    if best:
        figures = [
            *(_rate(best.request_rate), f"{best.ttft_p90_ms:,.0f} ms"),
            *(f"{best.itl_p90_ms:,.0f} ms", f"{best.prompts_helped:.0%}"),
            f"{best.streams_helped:.0%}",
        ]
    return _ROW.format(split.prefill_workers, split.decode_workers, *figures, limit)


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _goodput(split: Split) -> float:
    return split.goodput.at_least or 0.0


def verdict(splits: list[Split], targets: Targets) -> str:
    # Of equals, the one with the most prefill workers has the smoothest streams at lower rates.
    best = max(splits, key=lambda split: (_goodput(split), split.prefill_workers))
    if not (rate := _goodput(best)):
        return "No split meets the targets at any rate tried. Raise the one that limits it."
    text = (
        f"Best: {best.prefill_workers} prefill and {best.decode_workers} decode, "
        f"for {_rate(rate)} requests a second."
    )
    if (seconds := best.requests / rate) < _SHORT_RUN_TARGETS * targets.ttft_ms / 1000:
        text += f" That is too high, as the run lasted only {seconds:.1f} s; raise --num-prompts."
    return text


def to_json(splits: list[Split]) -> dict[str, Any]:
    rows = [asdict(split) | {"goodput": asdict(split.goodput)} for split in splits]
    return {"format_version": FORMAT_VERSION, "splits": rows}


def draw(splits: list[Split], title: str, wanted_rate: float | None, path: Path) -> None:
    from matplotlib.figure import Figure  # which is slow to import

    from kvrelay_cli.bench.plot import save

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes, rates = figure.subplots(), [_goodput(split) for split in splits]
    names = [f"{split.prefill_workers} + {split.decode_workers}" for split in splits]
    bars = axes.bar(names, rates, color=["C1" if rate == max(rates) else "C0" for rate in rates])
    axes.bar_label(bars, [_rate(rate) if rate else "none" for rate in rates])
    if wanted_rate:
        axes.axhline(wanted_rate, color="grey", linestyle="--", linewidth=1, label="rate wanted")
        axes.legend(loc="lower right")
    axes.set(xlabel="prefill + decode workers", ylabel="simulated goodput, requests a second")
    axes.set_title(title, parse_math=False)
    axes.margins(y=0.1)
    save(figure, path)
