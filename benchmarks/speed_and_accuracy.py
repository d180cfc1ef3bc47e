"""Draws decode speed against KL divergence, from reports of `bench serve` and `eval` on a GPU, without MLA."""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4_backend.bench.serve.backends import BACKENDS, BF16, FP8_BACKENDS, OURS
from fp4_backend.bench.serve.capacity import CACHE
from fp4_backend.bench.serve.models import MODELS
from fp4_backend.bench.shapes import EngineShape
from fp4_backend.bench.stored_report import UnusableError, read_report
from fp4_backend.cli.arguments import output_path, parsed_by, write_plot
from fp4_backend.common.device import CPU
from fp4_backend.integrations.vllm.tools.messages import printable
from fp4_backend.integrations.vllm.tools.peers import LOW_BIT_CACHES
from fp4_backend.options import BACKEND_NAME, OPTIONS_KEY, Options

TASKS = {"perplexity": "Prose", "lookup": "Long-range look-up"}
OUR_PRESETS = {"default": BACKEND_NAME, "accurate": f"{BACKEND_NAME}, accurate"}
FP8 = "FP8"
STYLES = {"default": ("#1558b0", "o"), "accurate": ("#00857a", "D"), BF16: ("#555555", "s")}
STYLES |= dict(zip(FP8_BACKENDS, [("#a3552b", "v"), ("#d9640a", "^")], strict=True))
STYLES |= dict(
    zip(LOW_BIT_CACHES, [("#8e44ad", "P"), ("#4d8c00", "X"), ("#c2185b", "<"), ("#7a6a00", ">")], strict=True)
)
LOW_BIT_TYPES = {dtype: name for name, (_, dtype) in LOW_BIT_CACHES.items()}
LABEL_INCHES, MARGIN_INCHES = 0.39, (0.95, 0.28)  # the margins lie below and above the panels
LEAST_LABELS = 6  # that the panels' height has room for


@dataclass(frozen=True)
class Speed:
    backend: str | None  # None: vLLM chose
    tokens_per_second: float
    cache_tokens: float
    limited_by: str | None


@dataclass(frozen=True)
class Loss:
    backend: str
    kl: dict[str, tuple[float, float, float]]  # by task: the value and its bounds, in thousandths of a nat


@dataclass(frozen=True)
class Point:
    cache: str  # a key of STYLES
    speed: Speed
    loss: Loss

    @property
    def name(self) -> str:
        if self.cache in (BF16, *FP8_BACKENDS):
            return f"{'BF16' if self.cache == BF16 else FP8}, {self.speed.backend}"
        return OUR_PRESETS.get(self.cache, self.cache)

    @property
    def details(self) -> str:
        unfilled = "" if self.speed.limited_by in (None, CACHE) else ", not filled"
        return f"{self.speed.cache_tokens / 1e6:.2f} M cache tokens{unfilled}"

    @property
    def borrows_loss(self) -> bool:
        return self.speed.backend not in (None, self.loss.backend)


def read_speeds(shape: EngineShape, report: Any) -> tuple[str, dict[str, Speed]]:
    """Where they were measured, and each by its key of STYLES."""
    if report["device"] == CPU.name:
        raise UnusableError("it is from the CPU mode, which has none of these backends")
    plain = Options.parse(report["engine_arguments"].get("additional_config", {}).get(OPTIONS_KEY, {}))
    ours = {OURS: asdict(plain)} | report.get("variants", {})
    speeds = {}
    for label, engine in report["engines"].items():
        cache = preset_of(ours[label]) if label in ours else label
        if cache in STYLES and (found := engine["shapes"].get(str(shape))):
            backend = BACKEND_NAME if label in ours else BACKENDS[label]["attention_backend"]
            rate, tokens = amount(found["decode_tokens_per_second"]), amount(engine["cache_tokens"])
            speeds[cache] = Speed(backend, rate, tokens, found["limited_by"])
    if missing := [cache for cache in (*OUR_PRESETS, BF16) if cache not in speeds]:
        raise UnusableError(f"it has no speed at {shape} for the {missing[0]} cache")
    if not set(speeds) & set(FP8_BACKENDS):
        raise UnusableError(f"it has no speed at {shape} for an FP8 cache")
    model = report["model"]
    model = f"{model.title()}'s shape with random weights" if model.lower() in MODELS else Path(model).name
    return printable(f"{model}, on {report['device']}"), speeds


def read_losses(report: Any) -> tuple[str, dict[str, Loss]]:
    """Where they were measured, and each by its key of STYLES. Under FP8 is eval's own FP8 row."""
    if not set(TASKS) <= set(report["tasks"]):
        raise UnusableError("it lacks the prose or the look-up")
    if BF16 not in report["caches"]:
        raise UnusableError("its reference is not a BF16 cache")
    fp8_caches = {BACKENDS[label]["attention_backend"]: label for label in FP8_BACKENDS}
    losses = {BF16: Loss(report["caches"][BF16]["backend"], dict.fromkeys(TASKS, (0, 0, 0)))}
    for label, row in report["caches"].items():
        if label == BF16:
            continue
        loss = Loss(row["backend"], {task: interval(report["tasks"][task]["figures"][label]["kl"]) for task in TASKS})
        if row["options"]:
            if preset := preset_of(row["options"]):
                losses[preset] = loss
        elif row["dtype"] in LOW_BIT_TYPES:
            losses[LOW_BIT_TYPES[row["dtype"]]] = loss
        elif row["dtype"] in ("fp8", "fp8_e4m3"):
            losses.setdefault(FP8, loss)
            if loss.backend in fp8_caches:
                losses.setdefault(fp8_caches[loss.backend], loss)
    if missing := [cache for cache in (*OUR_PRESETS, FP8) if cache not in losses]:
        raise UnusableError(f"it has no row for the {missing[0]} cache")
    return printable(f"{Path(report['model']).name}, on {report['setup']['device']}"), losses


def preset_of(stored: dict[str, Any]) -> str | None:
    """None if an option differs, since the point would then be mislabelled. Neither preset reads the sparse ones.

    An older report lacks the options that came later.
    """
    given = {name: value for name, value in stored.items() if name not in ("dense_below", "sparse_pass")}
    presets = {name: Options.parse({"preset": name}) for name in OUR_PRESETS}
    return next((name for name, preset in presets.items() if replace(preset, **given) == preset), None)


def amount(number: Any) -> float:
    if not 0 <= number < math.inf:
        raise ValueError(number)
    return float(number)


def interval(estimate: Any) -> tuple[float, float, float]:
    """One sample gives no bounds."""
    value = amount(estimate["value"])
    low, high = (value if estimate[bound] is None else amount(estimate[bound]) for bound in ("low", "high"))
    return 1000 * value, 1000 * min(low, value), 1000 * max(high, value)


def pair(speeds: dict[str, Speed], losses: dict[str, Loss]) -> list[Point]:
    """The fastest first. An FP8 backend that eval did not run borrows the loss of eval's own FP8 row."""
    known = dict.fromkeys(FP8_BACKENDS, losses[FP8]) | losses
    for cache in sorted((speeds.keys() ^ known.keys()) & LOW_BIT_CACHES.keys()):
        print(f"{cache} is left out, since only one of the reports has it.", file=sys.stderr)
    points = [Point(cache, speed, known[cache]) for cache, speed in speeds.items() if cache in known]
    return sorted(points, key=lambda point: -point.speed.tokens_per_second)


def draw(points: Sequence[Point], shape: EngineShape, speed_source: str, loss_source: str) -> Figure:
    labels, (below, above) = max(len(points) + 1, LEAST_LABELS), MARGIN_INCHES
    figure = Figure(figsize=(8.4, inches := below + labels * LABEL_INCHES + above))
    panels = figure.subplots(1, len(TASKS), sharey=True)
    figure.subplots_adjust(left=0.11, right=0.76, bottom=below / inches, top=1 - above / inches, wspace=0.06)
    top = 1.12 * points[0].speed.tokens_per_second
    for axes, (task, title) in zip(panels, TASKS.items(), strict=True):
        for point in points:
            draw_point(axes, point, task)
        widest = max(point.loss.kl[task][2] for point in points) or 1
        axes.set(xlim=(-0.05 * widest, 1.05 * widest), ylim=(0, top), xlabel="KL from BF16, millinats (less is better)")
        axes.set_title(title, size=10)
        axes.locator_params("x", steps=[1, 2, 5, 10], nbins=6)
        axes.spines[["top", "right"]].set_visible(False)
    requests, context = str(shape).split("x")
    load = f"cache full of {context} requests" if shape.requests is None else f"{requests} requests of {context}"
    panels[0].set_ylabel(f"Decode, tokens/s\n{load}")
    panels[0].yaxis.set_major_formatter("{x:,.0f}")
    heights = spread([point.speed.tokens_per_second / top for point in points], 1 / labels)
    for point, height in zip(points, heights, strict=True):
        draw_label(panels[-1], point, height)
    borrowed = [f" {point.speed.backend} shows {point.loss.backend}'s KL." for point in points if point.borrows_loss]
    notes = f"Speed and cache tokens: {speed_source}.\nKL: {loss_source}, with 95% intervals.{''.join(borrowed)}"
    figure.text(0.012, 0.025, notes, size=8.5, color="#444444", linespacing=1.4, wrap=True)
    return figure


def draw_point(axes: Axes, point: Point, task: str) -> None:
    (colour, marker), (value, low, high) = STYLES[point.cache], point.loss.kl[task]
    rate, face = point.speed.tokens_per_second, "white" if point.borrows_loss else colour
    axes.axhline(rate, color=colour, linewidth=0.6, alpha=0.35)
    margins = [[value - low], [high - value]]
    axes.errorbar(value, rate, xerr=margins, color=colour, marker=marker, markerfacecolor=face, markersize=6, capsize=2)


def draw_label(axes: Axes, point: Point, height: float) -> None:
    """In the margin, where one label serves both panels and covers no point."""
    colour, line_end = STYLES[point.cache][0], point.speed.tokens_per_second / axes.get_ylim()[1]
    style: dict[str, Any] = {"color": colour, "transform": axes.transAxes, "clip_on": False}
    axes.plot([1, 1.05], [line_end, height], linewidth=0.6, alpha=0.35, **style)
    axes.text(1.06, height, point.name, weight="bold", va="bottom", **style)
    axes.text(1.06, height - 0.01, point.details, va="top", size=8.5, **style)


def spread(heights: Sequence[float], gap: float) -> list[float]:
    """Falling heights, each moved until it clears the label above and leaves room for those below."""
    placed: list[float] = []
    for below, height in zip(reversed(range(len(heights))), heights, strict=True):
        placed.append(min(max(height, (below + 0.5) * gap), placed[-1] - gap if placed else 1))
    return placed


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speed", type=Path, help="a report of `bench serve --preset accurate --json`")
    parser.add_argument("accuracy", type=Path, help="a report of `eval --preset default --preset accurate --json`")
    parser.add_argument("plot", type=output_path(".png", ".svg", ".pdf"), help="the picture to write")
    parser.add_argument("--shape", type=parsed_by(EngineShape.parse), default="fullx16k", help="default: %(default)s")
    arguments = parser.parse_args(argv)
    shape = arguments.shape
    serve, evaluate = f"bench serve --shapes {shape} --preset accurate", "eval MODEL --preset default --preset accurate"
    try:
        speed_source, speeds = read_report(
            arguments.speed, "bench serve", partial(read_speeds, shape), name="the speed report", command=serve
        )
        loss_source, losses = read_report(
            arguments.accuracy, "eval", read_losses, name="the accuracy report", command=evaluate
        )
    except ValueError as error:
        sys.exit(str(error))
    with matplotlib.rc_context({"font.size": 9}):
        write_plot(arguments.plot, partial(draw, pair(speeds, losses), shape, speed_source, loss_source), dpi=180)


if __name__ == "__main__":
    main()
