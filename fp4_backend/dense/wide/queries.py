"""All that needs the model's own queries: rotating them for the pages, and attending to the chunk's exact keys."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import part_size
from fp4_backend.cache.kernels.rotation import hadamard_signs, rotate_parts, unsmooth
from fp4_backend.cache.kernels.unpack import reorder_dims
from fp4_backend.common.kernels.exact import attend_exactly
from fp4_backend.common.kernels.launch import follow_previous_kernel
from fp4_backend.common.kernels.mask import window_start
from fp4_backend.common.kernels.rows import Rows, below, load_heads, padded, row_pointers
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.decode.plan_kernel import NUM_BLOCKS
from fp4_backend.dense.wide.tasks import Scratch, Work, name_rows, read_rows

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
    VALUE_SIZE: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
    IN_OPERAND_ORDER: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program reads a row before it writes it, so the output may be the query."""
    PART: tl.constexpr = part_size(HEAD_SIZE)
    row, dim = tl.arange(0, ROWS_AT_ONCE), tl.arange(0, padded(HEAD_SIZE))[None, :]
    parts = KV_HEADS * work.head_rows // ROWS_AT_ONCE
    items = tl.load(tasks.counts + NUM_BLOCKS) * parts
    signs = hadamard_signs(min(PART, 128))
    # A pipelined loop would load its first queries ahead of the wait.
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), num_stages=1):
        rows = read_rows(tasks, work, item // parts, item % parts * ROWS_AT_ONCE, KV_HEADS, GROUP)
        in_chunk, head, real = name_rows(rows, row[:, None], GROUP)
        token = rows.first_token + in_chunk
        follow_previous_kernel(DEPENDENT_LAUNCH)  # the plan is older than that kernel
        queries = load_heads(query, token, head, HEAD_SIZE, real)
        smoothed = unsmooth(queries.to(tl.float32), smoothing, rows.kv_head, HEAD_SIZE)
        rotated, factors = _rotate(smoothed, signs, scoring.scale, HEAD_SIZE)
        if IN_OPERAND_ORDER:
            rotated = reorder_dims(rotated.reshape(rotated.numel // PART, PART)).reshape(rotated.shape)
        places = scratch.queries + rows.index * HEAD_SIZE + (row[:, None] * HEAD_SIZE + dim)
        tl.store(places, rotated, below(dim, HEAD_SIZE))
        tl.store(scratch.factors + rows.index + row, factors)

        log_sums = tl.full((ROWS_AT_ONCE,), MINUS_INFINITY, tl.float32)
        if key is not None:  # noqa: SIM102 - this test is made at compile time
            if (rows.query_len > 1) & (rows.first < rows.stop):
                first = rows.first_token + window_start(rows.first // GROUP, scoring.window)
                stop = rows.first_token + tl.cdiv(tl.minimum(rows.first + ROWS_AT_ONCE, rows.stop), GROUP)
                output, log_sums = attend_exactly(
                    queries,
                    token,
                    head,
                    key,
                    value,
                    rows.kv_head,
                    first,
                    stop,
                    scoring,
                    HEAD_SIZE,
                    VALUE_SIZE,
                    AHEAD=False,
                )
                tl.store(row_pointers(out, token, head, VALUE_SIZE), output, real)
        tl.store(scratch.chunk_log_sums + rows.index + row, log_sums)
    follow_previous_kernel(DEPENDENT_LAUNCH)
    tl.store(scratch.drawn, 0, tl.program_id(0) == 0)


@triton.jit
def _rotate(
    queries: tl.tensor, signs: tl.tensor, scale: tl.tensor, HEAD_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """To FP16, and what turns each row's products into scores: 1 if possible."""
    largest = tl.maximum(tl.max(tl.abs(queries), 1), 2.0**-60)
    rotated = rotate_parts((queries * (1 / largest)[:, None]).to(tl.float16), signs, HEAD_SIZE)
    factors = largest * (scale * part_size(HEAD_SIZE) ** -0.5)
    unscaled = (tl.max(tl.abs(queries), 1) == 0) | (factors >= _LEAST_FACTOR) & (factors <= _MOST_FACTOR)
    return (rotated * tl.where(unscaled, factors, 1.0)[:, None]).to(tl.float16), tl.where(unscaled, 1.0, factors)
