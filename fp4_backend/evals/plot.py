"""An evaluation as a picture: accuracy against bytes, KL by position, and scores by length, depth and task."""

from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4_backend.evals.evaluation import Evaluation
from fp4_backend.evals.facts import KINDS
from fp4_backend.evals.figures import Figures
from fp4_backend.evals.report import COLUMNS
from fp4_backend.evals.stats import CONFIDENCE, Estimate
from fp4_backend.integrations.vllm.tools.messages import printable

_MARKERS = "osD^v<>PX"
_PANELS_PER_ROW = 3
_MOST_SPREAD = 20


@dataclass(frozen=True)
class _Panel:
    title: str
    axis: str
    metric: str
    bins: dict[str, Figures]
    places: dict[str, float] | None = None  # of each cache on the axis, if there is one bin


def draw(evaluation: Evaluation) -> Figure:
    panels = _panels(evaluation)
    columns = min(len(panels) + 1, _PANELS_PER_ROW)
    rows = len(panels) // columns + 1
    figure = Figure(figsize=(4.4 * columns, 3.3 * rows), layout="constrained")
    figure.suptitle(f"{printable(evaluation.model)}, with {CONFIDENCE:.0%} intervals")
    handles: dict[str, Artist] = {}
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw_panel(axes, panel, list(evaluation.caches))
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    legend = figure.add_subplot(rows, columns, len(panels) + 1)
    labels = [label for label in evaluation.caches if label in handles]
    legend.legend([handles[label] for label in labels], labels, loc="center", frameon=False)
    legend.set_axis_off()
    return figure


def _panels(evaluation: Evaluation) -> list[_Panel]:
    tasks, panels = evaluation.tasks, []
    kibibytes = {label: (row["token_bytes"] or np.nan) / 1024 for label, row in evaluation.caches.items()}
    for name, title in ("perplexity", "Prose"), ("replies", "Replies"), ("lookup", KINDS["lookup"].title):
        if name in tasks:
            panels.append(_Panel(title, "KiB a token", "kl", {"": tasks[name].figures}, kibibytes))
    if "perplexity" in tasks:
        panels.append(_Panel("Prose", "position, up to", "kl", tasks["perplexity"].breakdowns["position"]))
    if "lookup" in tasks:
        by_length, by_depth = (tasks["lookup"].breakdowns[axis] for axis in ("length", "depth"))
        panels.append(_Panel(KINDS["lookup"].title, "document length", "kl", by_length))
        panels.append(_Panel(KINDS["lookup"].title, "depth of the fact", "score", by_depth))
    for name, kind in KINDS.items():
        if name in tasks:
            panels.append(_Panel(kind.title, "document length", "score", tasks[name].breakdowns["length"]))
    if "gsm8k" in tasks:
        panels.append(_Panel("GSM8K", "KiB a token", "score", {"": tasks["gsm8k"].figures}, kibibytes))
    return panels


def _draw_panel(axes: Axes, panel: _Panel, labels: list[str]) -> None:
    column, bins = COLUMNS[panel.metric], np.arange(len(panel.bins))
    for index, label in enumerate(labels):
        estimates = [figures.get(label, {}).get(panel.metric) for figures in panel.bins.values()]
        if panel.places and None in estimates:  # the reference's KL
            estimates = [Estimate(0, 0, 0)]
        if None in estimates:
            continue
        value, low, high = np.array([[*vars(estimate).values()] for estimate in estimates]).T * column.unit
        margins = np.nan_to_num([value - low, high - value]).clip(0)
        shift, marker = (index - (len(labels) - 1) / 2) * 0.3 / len(labels), _MARKERS[index % len(_MARKERS)]
        places = [panel.places[label]] if panel.places else bins + shift
        size = 6 if panel.places else 4
        axes.errorbar(places, value, margins, color=f"C{index}", marker=marker, markersize=size, label=label)
    axes.set(title=panel.title, xlabel=panel.axis, ylabel=column.heading)
    if panel.places:
        axes.set_xlim(left=0)
        losses = [row["kl"].value for row in panel.bins[""].values() if "kl" in row and row["kl"].value > 0]
        if losses and max(losses) > _MOST_SPREAD * min(losses):  # or the worst cache would flatten the others
            axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(min(losses))), linscale=0.3)
    else:
        axes.set_xticks(bins, list(panel.bins), fontsize="small")
        axes.set_xlim(-0.5, len(bins) - 0.5)
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", alpha=0.3)
