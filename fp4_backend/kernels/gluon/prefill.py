"""Persistent prefill attention for Hopper: two consumer warp groups, fed by a warp of TMA loads and a query loader."""

from collections import namedtuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp4_backend.kernels.gluon.prefill_consumer import Consumer, consume
from fp4_backend.kernels.gluon.prefill_loads import (
    CONSUMER_ROWS,
    Sources,
    TaskRange,
    allocate_ring,
    load_queries,
    load_tiles,
    tile_descriptor,
)
from fp4_backend.kernels.triton.combine import Partials
from fp4_backend.kernels.triton.prefill_results import Results
from fp4_backend.kernels.triton.prefill_tasks import Sight, Work
from fp4_backend.kernels.triton.rows import Rows, as_rows
from fp4_backend.metadata.prefill_plan import PrefillPlan
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.varlen import PagedBatch

# Three warp groups share the register file.
_LAUNCH_REGISTERS, _CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 168, gl.constexpr(232), gl.constexpr(40)
TUNE = dict(chain=0, q_regs=1, turns=1, store=2, lazy=1, x1=0, x2=0)


class Flags:
    def __init__(self, **k):
        self.__dict__.update(k)

    def __repr__(self):
        return "_".join(f"{a}{b}" for a, b in self.__dict__.items())

    def __hash__(self):
        return hash(repr(self))

    def __eq__(self, other):
        return repr(self) == repr(other)


def attend(
    query: torch.Tensor,
    chunk: tuple[torch.Tensor, torch.Tensor] | None,
    workspace: torch.Tensor,
    batch: PagedBatch,
    plan: PrefillPlan,
    offsets: torch.Tensor,
    scoring: Scoring,
    results: Results,
) -> None:
    shape, settings = plan.shape, plan.shape.settings
    if query.data_ptr() % 16 or query.stride(0) % 16 or query.stride(1) % 16:  # or its copies would not be vectorised
        query = query.new_empty(query.shape).copy_(query)
    key, value = chunk or (workspace, workspace)
    prefill_kernel[(plan.workers,)](
        as_rows(query),
        *(tile_descriptor(rows, settings.tile_tokens) for rows in (key, value, workspace)),
        plan.parts,
        offsets,
        batch.query_offsets,
        batch.kv_lens,
        shape.window,
        int(shape.exact_chunks),
        scoring.base_2_scale,
        scoring.base_2_soft_cap,
        *results,
        KV_HEADS=shape.kv_heads,
        GROUP=shape.group,
        ROWS=settings.rows,
        STAGES=settings.stages,
        X=Flags(**TUNE | ({"q_regs": 0} if shape.head_size > 128 else {})),
        num_warps=4,
        maxnreg=_LAUNCH_REGISTERS,
        launch_pdl=True,
    )


@gluon.jit(
    do_not_specialize=["window", "exact_chunks"],
    do_not_specialize_on_alignment=["offsets", "query_offsets", "kv_lens", "lse", "sinks"],
)
def prefill_kernel(
    query: Rows,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    workspace: tma.tensor_descriptor,
    parts: gl.tensor,
    offsets: gl.tensor,
    query_offsets: gl.tensor,
    kv_lens: gl.tensor,
    window: gl.tensor,
    exact_chunks: gl.tensor,
    scale: gl.tensor,
    soft_cap: gl.tensor | None,
    out: Rows,
    lse: gl.tensor | None,
    sinks: gl.tensor | None,
    partials: Partials,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    X: gl.constexpr,
) -> None:
    TOKENS: gl.constexpr = key.block_shape[2]
    HEAD_SIZE: gl.constexpr = key.block_shape[3]
    CONSUMERS: gl.constexpr = ROWS // CONSUMER_ROWS
    gl.static_assert(CONSUMERS == 2)
    query_ring = allocate_ring(key.dtype, CONSUMERS, CONSUMER_ROWS, HEAD_SIZE, 64, 1)
    key_ring = allocate_ring(key.dtype, STAGES, TOKENS, HEAD_SIZE, 1, CONSUMERS)
    value_ring = allocate_ring(key.dtype, STAGES, TOKENS, HEAD_SIZE, 1, CONSUMERS)
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()

    work = Work(parts, query_offsets, kv_lens, Sight(window, exact_chunks))
    tasks = TaskRange(work, gl.load(offsets + gl.program_id(0)), gl.load(offsets + gl.program_id(0) + 1))
    if tasks.first == tasks.stop:
        return
    consumer = Consumer(tasks, query_ring, key_ring, value_ring, scale, soft_cap, Results(out, lse, sinks, partials))
    gl.warp_specialize(
        [
            (consume, (consumer, 0, KV_HEADS, GROUP, X)),
            (consume, (consumer, 1, KV_HEADS, GROUP, X)),
            (load_queries, (tasks, query, query_ring, GROUP, ROWS, TOKENS)),
            (load_tiles, (tasks, Sources(key, value, workspace), key_ring, value_ring, GROUP, ROWS)),
        ],
        [4, 2, 1],
        [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS, _PRODUCER_REGISTERS],
    )
