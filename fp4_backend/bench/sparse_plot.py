"""`bench sparse` as a picture: speed, and the look-up's accuracy, against the share."""

import textwrap
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4_backend.bench.accuracy import Accuracy
from fp4_backend.bench.labels import BF16, DECODE, HEADINGS, PREFILL
from fp4_backend.bench.shares import write_share
from fp4_backend.bench.sparse_report import SparseResult, SparseRow

_PANEL_INCHES, _PANEL_CHARACTERS = 4.6, 48


def draw(results: Sequence[SparseResult], accuracy: Accuracy | None, title: str) -> Figure:
    """Where FlashAttention did not run, prefills too are set against our dense kernel."""
    phases = {phase: shown for phase in (DECODE, PREFILL) if (shown := [r for r in results if r.phase == phase])}
    count = len(phases) + (accuracy is not None)
    figure = Figure(figsize=(_PANEL_INCHES * count, 4.2), layout="constrained")
    figure.suptitle(textwrap.fill(title, _PANEL_CHARACTERS * count), fontsize="medium")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, (phase, shown) in zip(panels, phases.items(), strict=False):
        if phase == PREFILL and all(result.flash_bf16 for result in shown):
            _draw_speeds(axes, shown, HEADINGS[BF16], lambda row: row.speed_up_over_flash)
        else:
            _draw_speeds(axes, shown, "dense FP4", lambda row: row.speed_up_over_dense)
    if accuracy:
        _draw_accuracy(panels[-1], accuracy)
    return figure


def _draw_speeds(
    axes: Axes, results: Sequence[SparseResult], baseline: str, speed_up: Callable[[SparseRow], float | None]
) -> None:
    for result in results:
        points = {row.share: speed_up(row) or 0 for row in result.sparse if not row.is_forced}
        axes.plot(list(points), list(points.values()), marker="o", markersize=4, label=result.shape)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(title=results[0].phase.capitalize(), ylabel=f"Speed-up over {baseline}")
    _finish(axes, [row.share for row in results[0].sparse])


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
