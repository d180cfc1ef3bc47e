"""Persistent prefill attention for Hopper: warp groups that compute, fed by one loader of queries and one of tiles."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.combine import Partials, Results
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.mask import Mask
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.scoring import ScoreArgs, Scoring
from fp4_backend.dense.prefill.distant.tiles import EightBitArgs
from fp4_backend.dense.prefill.hopper.consumer import Consumer, consume
from fp4_backend.dense.prefill.hopper.distant import EightBit, allocate_ones
from fp4_backend.dense.prefill.hopper.mainloop import Feed
from fp4_backend.dense.prefill.hopper.producer import (
    CONSUMER_ROWS,
    Sources,
    TaskRange,
    aligned,
    allocate_ring,
    load_divided_tiles,
    load_queries,
    load_tiles,
    registers_at_launch,
    tile_descriptor,
)
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.tasks import Work

_QUERY_LOADER_WARPS = gl.constexpr(2)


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
    key, value = (tile_descriptor(rows, settings.tile_tokens) for rows in chunk or (workspace, workspace))
    _launch(
        (plan.workers,),
        query.device,
        as_rows(aligned(query)),
        key,
        value,
        key if workspace is key.base else tile_descriptor(workspace, settings.tile_tokens),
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
        ROWS=settings.rows,
        STAGES=settings.stages,
        QUERY_STAGES=settings.query_stages,
        num_warps=4,
        maxnreg=registers_at_launch(settings.warps),
        launch_pdl=True,
    )


@gluon.jit(
    do_not_specialize=["exact_chunks", "scoring"],
    do_not_specialize_on_alignment=["offsets", "query_offsets", "kv_lens", "lse"],
)
def prefill_kernel(
    query: Rows,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    workspace: tma.tensor_descriptor,
    eight_bit: EightBitArgs | None,
    splits: gl.tensor,
    offsets: gl.tensor,
    query_offsets: gl.tensor,
    kv_lens: gl.tensor,
    exact_chunks: gl.tensor,
    scoring: ScoreArgs,
    out: Rows,
    lse: gl.tensor | None,
    partials: Partials,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    QUERY_STAGES: gl.constexpr,
) -> None:
    TOKENS: gl.constexpr = key.block_shape[2]
    HEAD_SIZE: gl.constexpr = key.block_shape[3]
    CONSUMERS: gl.constexpr = ROWS // CONSUMER_ROWS
    query_ring = allocate_ring(
        key.dtype, QUERY_STAGES * CONSUMERS, CONSUMER_ROWS, HEAD_SIZE, 32 * _QUERY_LOADER_WARPS, 1
    )
    key_ring = allocate_ring(key.dtype, STAGES, TOKENS, HEAD_SIZE, 1, CONSUMERS)
    value_ring = allocate_ring(key.dtype, STAGES, TOKENS, HEAD_SIZE, 1, CONSUMERS)
    distant = None if eight_bit is None else EightBit(eight_bit.scales, allocate_ones())
    fence_async_shared()
    follow_previous_kernel(DEPENDENT_LAUNCH=True)

    work = Work(splits, query_offsets, kv_lens, Mask(scoring.window, exact_chunks))
    first, stop = gl.load(offsets + gl.program_id(0)), gl.load(offsets + gl.program_id(0) + 1)
    tasks = TaskRange(work, first, stop, None if eight_bit is None else eight_bit.least_keys)
    if tasks.first == tasks.stop:
        return
    feed = Feed(key_ring, value_ring, scoring.scale, scoring.soft_cap)
    consumer = Consumer(tasks, query_ring, feed, scoring.slopes, scoring.sinks, Results(out, lse, partials), distant)
    sources = Sources(key, value, workspace)
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (consume, (consumer, 0, ROWS, KV_HEADS, GROUP)),
                (consume, (consumer, 1, ROWS, KV_HEADS, GROUP)),
                (load_queries, (tasks, query, query_ring, GROUP, ROWS, TOKENS)),
                (
                    load_tiles if eight_bit is None else load_divided_tiles,
                    (tasks, sources, key_ring, value_ring, GROUP, ROWS),
                ),
            ],
            worker_num_warps=[4, _QUERY_LOADER_WARPS, 1],
            worker_num_regs=[232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (consumer, 0, ROWS, KV_HEADS, GROUP)),
                (consume, (consumer, 1, ROWS, KV_HEADS, GROUP)),
                (consume, (consumer, 2, ROWS, KV_HEADS, GROUP)),
                (load_queries, (tasks, query, query_ring, GROUP, ROWS, TOKENS)),
                (load_tiles, (tasks, sources, key_ring, value_ring, GROUP, ROWS)),
            ],
            worker_num_warps=[4, 4, _QUERY_LOADER_WARPS, 1],
            worker_num_regs=[160, 160, 32, 32],
        )


_launch = Relauncher(prefill_kernel)
