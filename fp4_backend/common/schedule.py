"""Sharing tasks among workers: longest first, each to the least loaded, and then a few swaps."""

import heapq
import itertools
import operator

import numpy as np
import torch

MAX_WORKERS = 1 << 20
_SWAP_DEPTH = 16  # swaps look at the end of each list, where the short tasks are
_SWAPS_PER_WORKER = 2


def lpt_schedule(
    costs: torch.Tensor, num_workers: int, *, groups: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Balance tasks over workers: worker `w` runs `tasks[offsets[w]:offsets[w + 1]]`, both int32.

    With a whole number a task in `groups`, the lowest group is shared out first, and every worker
    meets the groups in order. Costs on a GPU are read back.
    """
    _check(costs, num_workers, groups)
    sizes = costs.detach().cpu().double().numpy()
    if not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise ValueError("costs must be finite and not negative")
    labels = np.zeros(len(sizes), np.int64) if groups is None else groups.cpu().numpy()
    lists, loads = _assign(sizes, np.lexsort((-sizes, labels)), num_workers)
    for _ in range(_SWAPS_PER_WORKER * num_workers):
        if not _swap(lists, loads, sizes, labels):
            break
    tasks, offsets = list(itertools.chain.from_iterable(lists)), [0, *itertools.accumulate(map(len, lists))]
    return (
        torch.tensor(tasks, dtype=torch.int32, device=costs.device),
        torch.tensor(offsets, dtype=torch.int32, device=costs.device),
    )


def _assign(costs: np.ndarray, order: np.ndarray, num_workers: int) -> tuple[list[list[int]], np.ndarray]:
    lists: list[list[int]] = [[] for _ in range(num_workers)]
    by_load = [(0.0, worker) for worker in range(num_workers)]
    for task, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, worker = by_load[0]
        lists[worker].append(task)
        heapq.heapreplace(by_load, (load + cost, worker))
    return lists, np.array([load for load, _ in sorted(by_load, key=operator.itemgetter(1))])


def _swap(lists: list[list[int]], loads: np.ndarray, costs: np.ndarray, groups: np.ndarray) -> bool:
    """Exchange the two tasks of one group that bring the heaviest and lightest worker closest, if any do."""
    heavy, light = loads.argmax(), loads.argmin()
    given, taken = lists[heavy][: -_SWAP_DEPTH - 1 : -1], lists[light][: -_SWAP_DEPTH - 1 : -1]
    gap, moved = loads[heavy] - loads[light], costs[given][:, None] - costs[taken]
    new_gaps = np.where(groups[given][:, None] == groups[taken], abs(gap - 2 * moved), gap)
    if new_gaps.min(initial=gap) >= gap:
        return False
    row, column = divmod(int(new_gaps.argmin()), len(taken))
    lists[heavy][-1 - row], lists[light][-1 - column] = taken[column], given[row]
    loads[heavy] -= moved[row, column]
    loads[light] += moved[row, column]
    return True


def _check(costs: torch.Tensor, num_workers: int, groups: torch.Tensor | None) -> None:
    if not isinstance(costs, torch.Tensor) or costs.dim() != 1 or costs.is_complex():
        raise ValueError("costs must be a 1-D tensor of real numbers, one a task")
    if isinstance(num_workers, bool) or not isinstance(num_workers, int | np.integer):
        raise ValueError(f"num_workers must be a whole number, not {num_workers!r}")
    if not 1 <= num_workers <= MAX_WORKERS:
        raise ValueError(f"num_workers must be from 1 to {MAX_WORKERS}, not {num_workers}")
    if groups is not None and not (
        isinstance(groups, torch.Tensor) and groups.shape == costs.shape and not groups.is_floating_point()
    ):
        raise ValueError(f"groups must be an integer tensor of shape {list(costs.shape)}, like costs")
