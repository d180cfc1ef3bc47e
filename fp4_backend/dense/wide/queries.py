"""All that needs the model's own queries: rotating them for the pages, and attending to the chunk's exact keys."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.rotation import hadamard_signs, times_hadamard, unsmooth
from fp4_backend.cache.kernels.unpack import reorder_dims
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.launch import follow_previous_kernel
from fp4_backend.common.kernels.mask import is_visible, window_start
from fp4_backend.common.kernels.rows import Rows, row_pointers
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.decode.plan_kernel import NUM_BLOCKS
from fp4_backend.dense.wide.tasks import QueryRows, Scratch, Work, name_rows, read_rows

# A row keeps FP16's precision when multiplied by these. Rotated, its largest value is between 1 and 512.
_LEAST_FACTOR, _MOST_FACTOR = tl.constexpr(2.0**-13), tl.constexpr(2.0**6)


@triton.jit(do_not_specialize=["work", "scoring"])
def wide_queries_kernel(
    query: Rows,
    key: Rows | None,
    value: Rows | None,
    smoothing: tl.tensor | None,
    tasks: TaskList,
    work: Work,
    scoring: ScoreArgs,
    out: Rows,
    scratch: Scratch,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
    IN_OPERAND_ORDER: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program reads a row before it writes it, so the output may be the query."""
    row, dim = tl.arange(0, ROWS_AT_ONCE), tl.arange(0, HEAD_SIZE)[None, :]
    parts = KV_HEADS * work.head_rows // ROWS_AT_ONCE
    signs = hadamard_signs(min(HEAD_SIZE, 128))
    follow_previous_kernel(DEPENDENT_LAUNCH)
    tl.store(scratch.drawn, 0, tl.program_id(0) == 0)
    for item in range(tl.program_id(0), tl.load(tasks.counts + NUM_BLOCKS) * parts, tl.num_programs(0)):
        rows = read_rows(tasks, work, item // parts, item % parts * ROWS_AT_ONCE, KV_HEADS, GROUP)
        in_chunk, head, real = name_rows(rows, row[:, None], GROUP)
        queries = tl.load(row_pointers(query, rows.first_token + in_chunk, head, HEAD_SIZE), real, 0.0)
        rotated, factors = _rotate(unsmooth(queries.to(tl.float32), smoothing, rows.kv_head), signs, scoring.scale)
        if IN_OPERAND_ORDER:
            rotated = reorder_dims(rotated)
        tl.store(scratch.queries + rows.index * HEAD_SIZE + (row[:, None] * HEAD_SIZE + dim), rotated)
        tl.store(scratch.factors + rows.index + row, factors)

        log_sums = tl.full((ROWS_AT_ONCE,), MINUS_INFINITY, tl.float32)
        if key is not None:  # noqa: SIM102 - this test is made at compile time
            if (rows.query_len > 1) & (rows.first < rows.stop):
                output, log_sums = _attend_to_chunk(queries, key, value, rows, scoring, GROUP)
                tl.store(row_pointers(out, rows.first_token + in_chunk, head, HEAD_SIZE), output, real)
        tl.store(scratch.chunk_log_sums + rows.index + row, log_sums)


@triton.jit
def _rotate(queries: tl.tensor, signs: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """To FP16, and what turns each row's products into scores: 1 if possible."""
    largest = tl.maximum(tl.max(tl.abs(queries), 1), 2.0**-60)
    rotated = times_hadamard((queries * (1 / largest)[:, None]).to(tl.float16), signs)
    factors = largest * (scale * queries.shape[1] ** -0.5)
    unscaled = (tl.max(tl.abs(queries), 1) == 0) | (factors >= _LEAST_FACTOR) & (factors <= _MOST_FACTOR)
    return (rotated * tl.where(unscaled, factors, 1.0)[:, None]).to(tl.float16), tl.where(unscaled, 1.0, factors)


@triton.jit
def _attend_to_chunk(
    queries: tl.tensor, key: Rows, value: Rows, rows: QueryRows, scoring: ScoreArgs, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output and the log-sum-exp. Positions count from the chunk's start."""
    ROWS: tl.constexpr = queries.shape[0]
    HEAD_SIZE: tl.constexpr = queries.shape[1]
    TOKENS: tl.constexpr = min(8192 // HEAD_SIZE, 64)
    in_chunk, head, _ = name_rows(rows, tl.arange(0, ROWS)[:, None], GROUP)
    last_query = (tl.minimum(rows.first + ROWS, rows.stop) - 1) // GROUP
    unit = scoring.scale if scoring.soft_cap is None else 1.0
    output, row_max, totals = softmax.start(ROWS, HEAD_SIZE)
    for first in range(window_start(rows.first // GROUP, scoring.window), last_query + 1, TOKENS):
        position = first + tl.arange(0, TOKENS)
        token, age = rows.first_token + tl.minimum(position, last_query)[:, None], in_chunk - position[None, :]
        keys = tl.load(row_pointers(key, token, rows.kv_head, HEAD_SIZE))
        values = tl.load(row_pointers(value, token, rows.kv_head, HEAD_SIZE))
        scores = softmax.product(queries, keys.T, None)
        if scoring.soft_cap is not None:
            scores = softmax.cap_scores(scores * scoring.scale, scoring.soft_cap)
        if scoring.slopes is not None:
            scores -= softmax.load_slopes(scoring.slopes, head) / unit * age
        scores = tl.where(is_visible(age, scoring.window), scores, MINUS_INFINITY)
        output, row_max, totals = softmax.add_values(output, row_max, totals, scores, values, unit)
    inverse, log_sums = softmax.normalize(totals, row_max * unit)
    return output * inverse[:, None], log_sums
