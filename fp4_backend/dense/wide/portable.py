"""The wide kernel's pass over the pages in plain Triton, which the interpreter runs too."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, TILE, CacheArgs, TableArgs, table_row
from fp4_backend.cache.kernels.rotation import unsmooth
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.launch import follow_previous_kernel
from fp4_backend.common.kernels.mask import is_visible
from fp4_backend.common.kernels.rows import load_padded, padded
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.wide.tasks import Scratch, Task, Work, count_tasks, draw, name_rows, read_task


@triton.jit(do_not_specialize=["table", "work", "scoring", "most_tiles"])
def portable_wide_kernel(
    cache: CacheArgs,
    table: TableArgs,
    tasks: TaskList,
    work: Work,
    scoring: ScoreArgs,
    scratch: Scratch,
    selected_tiles: tl.tensor | None,
    most_tiles: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`selected_tiles`, as [request, KV head, tile], marks the only tiles to repair."""
    follow_previous_kernel(DEPENDENT_LAUNCH)
    number, num_tasks = tl.program_id(0), count_tasks(tasks, work, KV_HEADS, ROWS)
    while number < num_tasks:
        task = read_task(tasks, work, number, KV_HEADS, GROUP, ROWS, RING_DEPTH)
        if task.rows.first < task.rows.stop:
            unit = (task.rows.request * KV_HEADS + task.rows.kv_head).to(tl.int64)
            selected = None if selected_tiles is None else selected_tiles + unit * most_tiles
            _attend(cache, table, task, scoring, scratch, selected, GROUP, ROWS, RING_DEPTH)
        number = draw(scratch, num_tasks)


@triton.jit
def _attend(
    cache: CacheArgs,
    table: TableArgs,
    task: Task,
    scoring: ScoreArgs,
    scratch: Scratch,
    selected_tiles: tl.tensor | None,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
) -> None:
    HEAD_SIZE: tl.constexpr = cache.head_size
    VALUE_SIZE: tl.constexpr = cache.value_size
    TOKENS: tl.constexpr = min(8192 // padded(HEAD_SIZE), PAGE)
    rows, row, dim = task.rows, tl.arange(0, ROWS), tl.arange(0, padded(HEAD_SIZE))[None, :]
    queries = load_padded(scratch.queries + (rows.index + row[:, None]) * HEAD_SIZE + dim, dim, HEAD_SIZE)
    query_factors = tl.load(scratch.factors + rows.index + row)
    in_chunk, head, _ = name_rows(rows, row[:, None], GROUP)
    pages = table_row(table, rows.request, rows.kv_head)
    output, row_max, totals = softmax.start(ROWS, VALUE_SIZE)
    first = task.first_page * PAGE
    while first < task.stop_page * PAGE:
        page, position, repaired = tl.load(pages + first // PAGE), first + tl.arange(0, TOKENS), None
        if selected_tiles is not None:
            is_old = (position < rows.kv_len - RING_DEPTH) & (position >= task.first_position // TILE * TILE)
            repaired = tl.load(selected_tiles + position // TILE, is_old, 0) != 0
        if first + TOKENS > rows.kv_len - RING_DEPTH:
            unpacked = load_rows(cache, page, rows.kv_head, first, rows.kv_len, TOKENS, RING_DEPTH, repaired)
        else:
            unpacked = load_rows(cache, page, rows.kv_head, first, rows.kv_len, TOKENS, 0, repaired)
        keys, key_factors, values, value_factors = unpacked
        scores = tl.dot(queries, keys.T) * key_factors[None, :] * query_factors[:, None]
        scores = softmax.cap_scores(scores, scoring.soft_cap)
        age = rows.kv_len - rows.query_len + in_chunk - position[None, :]
        if scoring.slopes is not None:
            scores -= softmax.load_slopes(scoring.slopes, head) * age
        read = (position >= task.first_position) & (position < task.stop_position)
        factor_logs, inverses = softmax.log_and_inverse(tl.where(read, value_factors, 1.0))
        scores = tl.where(
            read[None, :] & is_visible(age, scoring.window), scores + factor_logs[None, :], MINUS_INFINITY
        )
        output, row_max, totals = softmax.add_cached_values(output, row_max, totals, scores, values, inverses)
        first += TOKENS
    inverse, log_sums = softmax.normalize(totals, row_max)
    output = unsmooth(output * inverse[:, None], cache.value_smoothing, rows.kv_head)
    tl.store(scratch.partials.outputs + (task.partial + row[:, None]) * VALUE_SIZE + tl.arange(0, VALUE_SIZE), output)
    tl.store(scratch.partials.log_sums + task.partial + row, log_sums)
