"""Latency against load, with a row for each workload."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fp4_backend.bench.harness.tables import Record
from fp4_backend.bench.traffic.figures import LATENCIES, THROUGHPUT

_STYLES = {"median": ("-", "o"), "p99": (":", "^")}


def draw_traffic(points: Sequence[Record], title: str) -> Figure:
    """The load is the rate of arrivals. Where clients wait for their replies, it is the throughput that they got."""
    workloads = list(dict.fromkeys(point["workload"] for point in points))
    labels = dict.fromkeys(label for point in points for label in point["servers"])
    colours = {label: f"C{number}" for number, label in enumerate(labels)}
    figure = Figure(figsize=(12, 1 + 3 * len(workloads)), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True)
    for row, workload in zip(figure.subplots(len(workloads), len(LATENCIES), squeeze=False), workloads, strict=True):
        for axes, latency in zip(row, LATENCIES, strict=True):
            _draw_panel(axes, [point for point in points if point["workload"] == workload], latency, colours)
    keys = [Line2D([], [], color=colour, label=label) for label, colour in colours.items()]
    keys += [Line2D([], [], color="black", ls=line, marker=mark, label=rank) for rank, (line, mark) in _STYLES.items()]
    if any(found["failed"] for point in points for found in point["servers"].values()):
        keys.append(Line2D([], [], color="black", ls="", marker="x", label="some requests failed"))
    figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 6), frameon=False)
    return figure


def _draw_panel(axes: Axes, points: Sequence[Record], latency: str, colours: dict[str, str]) -> None:
    for label, colour in colours.items():
        measured = [(point["rate"], point["servers"][label]) for point in points if label in point["servers"]]
        for rank, (line, mark) in _STYLES.items():
            figure = f"{rank}_{latency}_ms"
            shown = [(rate or found[THROUGHPUT], found) for rate, found in measured if found[figure]]
            loads, times = [load for load, _ in shown], [found[figure] for _, found in shown]
            axes.plot(loads, times, color=colour, ls=line, marker=mark, markersize=4)
            failed = [number for number, (_, found) in enumerate(shown) if found["failed"]]
            axes.plot(loads, times, color=colour, ls="", marker="x", markersize=11, markevery=failed)
    is_paced = points[0]["rate"]
    axes.set_title(points[0]["workload" if is_paced else "point"], fontsize="medium")
    axes.set(xlabel="Requests a second" if is_paced else "Output tokens a second", ylabel=f"{LATENCIES[latency]}, ms")
    axes.set_xlim(0, 1.08 * max(axes.dataLim.xmax, 1))
    if axes.dataLim.ymax > 20 * axes.dataLim.ymin > 0:  # an overloaded server would flatten the others
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.08 * max(axes.dataLim.ymax, 1))
    axes.grid(alpha=0.3)
