"""`bench decode` as a picture: speed-up and bandwidth by shape."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4_backend.bench.decode_report import DecodeResult, attention_contenders
from fp4_backend.bench.labels import BF16, HEADINGS

_COLOURS = dict(zip(HEADINGS, ("C0", "C7", "C7", "C1", "C2", "C4"), strict=True))


def draw(results: Sequence[DecodeResult], title: str) -> Figure:
    """Without FlashAttention's BF16 times, it shows bandwidth only."""
    has_baseline = any(BF16 in result.contenders for result in results)
    figure = Figure(figsize=(max(8, 0.9 * len(results)), 6.4 if has_baseline else 3.8), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True)
    *upper, lower = figure.subplots(1 + has_baseline, sharex=True, squeeze=False)[:, 0]
    for axes in upper:
        _draw(axes, results, f"Speed-up over {HEADINGS[BF16]}", _speed_up)
        axes.axhline(1, color="black", linewidth=0.6)
    _draw(lower, results, "Cache read, TB/s", lambda result, name: result.contenders[name].terabytes_per_second)
    lower.set_xticks(range(len(results)), [result.shape.replace("+", "\n+") for result in results], size="small")
    lower.set_xlabel("Requests x context")
    (upper or [lower])[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(HEADINGS), frameon=False)
    return figure


def _speed_up(result: DecodeResult, name: str) -> float:
    baseline = result.contenders.get(BF16)
    return baseline.microseconds / result.contenders[name].microseconds if baseline else 0


def _draw(
    axes: Axes, results: Sequence[DecodeResult], label: str, height: Callable[[DecodeResult, str], float]
) -> None:
    shown = attention_contenders(results)
    width = 0.8 / len(shown)
    for index, name in enumerate(shown):
        bars = {
            place + (index + 0.5) * width - 0.4: height(result, name)
            for place, result in enumerate(results)
            if name in result.contenders
        }
        axes.bar(list(bars), list(bars.values()), width, color=_COLOURS[name], label=HEADINGS[name])
    axes.set(ylabel=label, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
