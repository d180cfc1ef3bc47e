"""The results of `bench decode` and `bench sparse` as pictures."""

import textwrap
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4_backend.bench.accuracy import Accuracy
from fp4_backend.bench.harness.tables import Record, of, ratio, that_ran
from fp4_backend.bench.labels import BF16, DECODE, HEADINGS, OURS, PEERS, PREFILL
from fp4_backend.bench.shapes import write_share

_COLOURS = dict(zip((OURS, *PEERS), ("C0", "C7", "C1", "C2", "C4"), strict=True))
_PANEL_INCHES, _PANEL_CHARACTERS = 4.6, 48


def draw_decode(results: Sequence[Record], title: str) -> Figure:
    """Speed-up and bandwidth by shape. Without FlashAttention's BF16 times, it shows bandwidth only."""
    has_baseline = bool(that_ran([BF16], results))
    figure = Figure(figsize=(max(8, 0.9 * len(results)), 6.4 if has_baseline else 3.8), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True)
    *upper, lower = figure.subplots(1 + has_baseline, sharex=True, squeeze=False)[:, 0]
    for axes in upper:
        label = f"Speed-up over {HEADINGS[BF16]}"
        _draw_bars(axes, results, label, lambda result, name: ratio(of(BF16)(result), of(name)(result)) or 0)
        axes.axhline(1, color="black", linewidth=0.6)
    _draw_bars(lower, results, "Cache read, TB/s", lambda result, name: of(name, "terabytes_per_second")(result))
    lower.set_xticks(range(len(results)), [result["shape"].replace("+", "\n+") for result in results], size="small")
    lower.set_xlabel("Requests x context")
    (upper or [lower])[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(_COLOURS), frameon=False)
    return figure


def draw_sparse(results: Sequence[Record], title: str, accuracy: Accuracy | None) -> Figure:
    """Speed and accuracy by share. Where FlashAttention did not run, prefills too are set against our dense kernel."""
    phases = {phase: shown for phase in (DECODE, PREFILL) if (shown := [r for r in results if r["phase"] == phase])}
    count = len(phases) + (accuracy is not None)
    figure = Figure(figsize=(_PANEL_INCHES * count, 4.2), layout="constrained")
    figure.suptitle(textwrap.fill(title, _PANEL_CHARACTERS * count), fontsize="medium")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, (phase, shown) in zip(panels, phases.items(), strict=False):
        if phase == PREFILL and all(result["flash_bf16"] for result in shown):
            _draw_speeds(axes, shown, HEADINGS[BF16], "speed_up_over_flash")
        else:
            _draw_speeds(axes, shown, "dense FP4", "speed_up_over_dense")
    if accuracy:
        _draw_accuracy(panels[-1], accuracy)
    return figure


def _draw_bars(axes: Axes, results: Sequence[Record], label: str, height: Callable[[Record, str], float]) -> None:
    shown = that_ran(_COLOURS, results)
    width = 0.8 / len(shown)
    for offset, name in enumerate(shown):
        bars = {
            index + (offset + 0.5) * width - 0.4: height(result, name)
            for index, result in enumerate(results)
            if name in result["contenders"]
        }
        axes.bar(list(bars), list(bars.values()), width, color=_COLOURS[name], label=HEADINGS[name])
    axes.set(ylabel=label, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)


def _draw_speeds(axes: Axes, results: Sequence[Record], baseline: str, field: str) -> None:
    for result in results:
        points = {row["share"]: row[field] for row in result["sparse"]}
        axes.plot(list(points), list(points.values()), marker="o", markersize=4, label=result["shape"])
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(title=results[0]["phase"].capitalize(), ylabel=f"Speed-up over {baseline}")
    _finish(axes, [row["share"] for row in results[0]["sparse"]])


def _draw_accuracy(axes: Axes, accuracy: Accuracy) -> None:
    """Rows may differ in other options too, so no line joins them."""
    reference = accuracy.reference
    axes.axhline(100 * reference.value, color="black", linewidth=0.8, label=reference.label.upper())
    axes.axhspan(100 * reference.low, 100 * reference.high, color="black", alpha=0.08, linewidth=0)
    for score in accuracy.ours:
        margins = [[100 * (score.value - score.low)], [100 * (score.high - score.value)]]
        axes.errorbar(score.share, 100 * score.value, margins, marker="o", markersize=4, label=_fitted(score.label))
    axes.set(title=_fitted(accuracy.model), ylabel="Look-up accuracy, %")
    _finish(axes, [score.share for score in accuracy.ours])


def _fitted(text: str) -> str:
    return text if len(text) <= _PANEL_CHARACTERS else f"...{text[3 - _PANEL_CHARACTERS :]}"


def _finish(axes: Axes, shares: Sequence[float]) -> None:
    ticks = sorted(set(shares))
    axes.set(xscale="log", xlabel="Share of the pages")
    axes.set_xticks(ticks, [write_share(share) for share in ticks], size="small")
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", frameon=False)
