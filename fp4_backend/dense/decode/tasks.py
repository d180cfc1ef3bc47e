"""A decode worker's view of the task list."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.cache.params import AttentionParams
from fp4_backend.dense.decode.mask import Lengths, visible_range
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.decode.plan_kernel import DRAWN, NO_STOP, SPLIT_FIELDS


class Split(NamedTuple):
    """A row of TaskList.splits, and which of its tasks is meant."""

    request: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    partial: gl.tensor
    first_page: gl.tensor
    kv_head: gl.tensor
    row_set: gl.tensor


class Task(NamedTuple):
    """A split, cut to what the request's queries see."""

    pages: gl.tensor  # the request's row of the page table
    kv_head: gl.tensor
    first_row: gl.tensor  # rows run over the request's queries and, within one, over the heads of the group
    start: gl.tensor  # tiles
    stop: gl.tensor
    kv_len: gl.tensor
    first_query: gl.tensor  # its position
    cached_stop: gl.tensor  # positions from here on are not read from the cache


def worker_settings(params: AttentionParams, plan: DecodePlan) -> dict[str, Any]:
    """The constants and launch options of a kernel that runs the plan's tasks."""
    cache, settings, dependent = params.cache, plan.shape.settings, params.gpu.has_dependent_launch
    return {
        "KV_HEADS": cache.kv_heads,
        "GROUP": plan.shape.group,
        "RING_DEPTH": cache.ring.depth,
        "ROWS": settings.rows,
        "DEPENDENT_LAUNCH": dependent,
        "num_warps": 1,
        "maxnreg": settings.registers,
        "launch_pdl": dependent,
    }


@gluon.jit
def read_split(
    tasks: TaskList, number: gl.tensor, row_sets: gl.tensor, max_splits: gl.tensor, KV_HEADS: gl.constexpr
) -> Split:
    """Neighbouring tasks read the same bytes for other rows, or the next head's bytes of the same pages."""
    head_number, row_set = divide(number, row_sets)
    fields = tasks.splits + gl.minimum(head_number // KV_HEADS, max_splits - 1) * SPLIT_FIELDS
    request, start, stop, partial, first_page = [gl.load(fields + field) for field in (0, 1, 2, 3, 4)]
    return Split(request, start, stop, partial, first_page, head_number % KV_HEADS, row_set)


@gluon.jit
def clip_to_visible(split: Split, pages: gl.tensor, lengths: Lengths, ROWS: gl.constexpr) -> tuple[Task, gl.tensor]:
    """Also the request's first token."""
    visible = visible_range(lengths, split.request)
    start, stop = gl.maximum(split.start, visible.first_tile), gl.minimum(split.stop, visible.stop_tile)
    task = Task(
        pages,
        split.kv_head,
        split.row_set * ROWS,
        start,
        stop,
        visible.kv_len,
        visible.first_query,
        visible.cached_stop,
    )
    return task, visible.first_token


@gluon.jit
def has_work(task: Task, GROUP: gl.constexpr) -> gl.tensor:
    return (task.start < task.stop) & (task.first_row < (task.kv_len - task.first_query) * GROUP)


@gluon.jit
def is_whole_result(split: Split, max_queries: gl.tensor) -> gl.tensor:
    """A single query in a single split leaves nothing to combine."""
    return (split.start == 0) & (split.stop == NO_STOP) & (max_queries == 1)


@gluon.jit
def draw(tasks: TaskList, num_tasks: gl.tensor) -> gl.tensor:
    """Every task is followed by one draw, so the last draw knows to reset the count for the next layer."""
    number = num_tasks
    if num_tasks > gl.num_programs(0):
        drawn = gl.atomic_add(tasks.counts + DRAWN, 1, sem="relaxed")
        if drawn == num_tasks - 1:
            gl.store(tasks.counts + DRAWN, 0)
        number = gl.num_programs(0) + drawn
    return number


@gluon.jit
def name_rows(task: Task, row: gl.tensor, GROUP: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each row's query within the request, its head, and whether the request has that query."""
    in_chunk, member = (task.first_row + row) // GROUP, (task.first_row + row) % GROUP
    return in_chunk, task.kv_head * GROUP + member, in_chunk < task.kv_len - task.first_query


@gluon.jit
def divide(number: gl.tensor, divisor: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Quotient and remainder. The divisor is mostly 1, and a division takes tens of dependent instructions."""
    quotient = number
    if divisor > 1:
        quotient = number // divisor
    return quotient, number - quotient * divisor
