"""The persistent prefill kernel for any GPU, and for the interpreter. A program walks its own list of tasks."""

import torch
import triton
import triton.language as tl

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, Results
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.mask import Mask, is_visible
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, SoftmaxState
from fp4_backend.common.scoring import ScoreArgs, Scoring
from fp4_backend.dense.prefill.distant.portable import add_distant_tiles
from fp4_backend.dense.prefill.distant.tiles import EightBitArgs, near_tile, read_divided_task
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.results import finish_rows, store_output, store_partial
from fp4_backend.dense.prefill.tasks import KeyTile, Task, Work, name_rows, needs_mask, read_task


def attend(
    query: torch.Tensor,
    chunk: tuple[torch.Tensor, torch.Tensor] | None,
    workspace: torch.Tensor,
    eight_bit: EightBitArgs | None,
    batch: PagedBatch,
    plan: PrefillPlan,
    offsets: torch.Tensor,
    scoring: Scoring,
    results: Results,
) -> None:
    shape, settings = plan.shape, plan.shape.settings
    _launch(
        (plan.workers,),
        query.device,
        as_rows(query),
        *map(as_rows, chunk or (workspace, workspace)),
        workspace,
        eight_bit,
        plan.splits,
        offsets,
        batch.query_offsets,
        batch.kv_lens,
        int(shape.exact_chunks),
        scoring.args,
        *results,
        KV_HEADS=shape.kv_heads,
        GROUP=shape.group,
        HEAD_SIZE=query.shape[2],
        ROWS=settings.rows,
        TOKENS=settings.tile_tokens,
        num_warps=settings.warps,
        num_stages=settings.stages,
    )


@triton.jit(
    do_not_specialize=["exact_chunks", "scoring"],
    do_not_specialize_on_alignment=["offsets", "query_offsets", "kv_lens", "lse"],
)
def portable_prefill_kernel(
    query: Rows,
    key: Rows,
    value: Rows,
    workspace: tl.tensor,
    eight_bit: EightBitArgs | None,
    splits: tl.tensor,
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    exact_chunks: tl.tensor,
    scoring: ScoreArgs,
    out: Rows,
    lse: tl.tensor | None,
    partials: Partials,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    work = Work(splits, query_offsets, kv_lens, Mask(scoring.window, exact_chunks))
    results = Results(out, lse, partials)
    row, column, dim = tl.arange(0, ROWS), tl.arange(0, TOKENS), tl.arange(0, HEAD_SIZE)[None, :]
    unit = scoring.scale if scoring.soft_cap is None else 1.0
    for index in range(tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)):
        if eight_bit is None:
            task = read_task(work, index, GROUP, ROWS, TOKENS)
        else:
            task, opening, distant = read_divided_task(work, eight_bit.least_keys, index, GROUP, ROWS)
        in_chunk, head, real = name_rows(task, row[:, None], GROUP)
        queries = tl.load(row_pointers(query, task.first_token + in_chunk, head, HEAD_SIZE), real, 0.0)
        output, row_max, totals = softmax.start(ROWS, HEAD_SIZE)

        for number in range(task.first_tile, task.stop_tile):
            tile = near_tile(task, None if eight_bit is None else opening, number, TOKENS)
            filled = column < tile.stop - tile.start
            keys = _load_tile(key, workspace, task, tile, filled, HEAD_SIZE)
            values = _load_tile(value, workspace + HEAD_SIZE, task, tile, filled, HEAD_SIZE)
            scores = softmax.product(queries, keys.T, None)
            if scoring.soft_cap is not None:
                scores = softmax.cap_scores(scores * scoring.scale, scoring.soft_cap)
            if scoring.slopes is not None:
                ages = task.prefix_len + in_chunk - (tile.start + column)[None, :]
                scores -= softmax.load_slopes(scoring.slopes, head) / unit * ages
            if needs_mask(task, tile, scoring.window, TOKENS):
                age = task.prefix_len + in_chunk - (tile.start + column)[None, :]
                scores = tl.where(is_visible(age, scoring.window) & filled[None, :], scores, MINUS_INFINITY)
            output, row_max, totals = softmax.add_values(output, row_max, totals, scores, values, unit)

        row_max *= unit
        if eight_bit is not None:  # noqa: SIM102 - this test is made at compile time
            if distant.first < distant.stop:
                near = SoftmaxState(output, totals, row_max)
                output, totals, row_max = add_distant_tiles(near, queries, workspace, eight_bit.scales, distant, unit)
        output *= finish_rows(results, scoring.sinks, task, row, totals, row_max, KV_HEADS, GROUP, ROWS)[:, None]
        if task.partial >= 0:
            store_partial(results, task, row[:, None], dim, output, GROUP, ROWS)
        else:
            store_output(results, task, row[:, None], dim, output, GROUP)


@triton.jit
def _load_tile(
    chunk: Rows, workspace: tl.tensor, task: Task, tile: KeyTile, filled: tl.tensor, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """The source is chosen by address, since loads inside a branch are not pipelined."""
    base = tl.where(tile.exact, chunk.data + task.kv_head.to(tl.int64) * chunk.head_stride, workspace)
    stride = tl.where(tile.exact, chunk.token_stride, 2 * HEAD_SIZE)
    rows = base + tile.first_row.to(tl.int64) * stride + tl.arange(0, filled.shape[0]).to(tl.int64)[:, None] * stride
    return tl.load(rows + tl.arange(0, HEAD_SIZE)[None, :], filled[:, None], 0.0)


_launch = Relauncher(portable_prefill_kernel)
