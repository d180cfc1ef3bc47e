"""A program takes some rows of one span and KV head."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.formats import padded_size
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.exact import attend_exactly
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows, load_heads, row_pointers
from fp4_backend.common.kernels.softmax import LOG2_E
from fp4_backend.common.scoring import ScoreArgs


@triton.jit(do_not_specialize=["scoring"])
def lookahead_kernel(
    query: Rows,
    key: Rows,
    value: Rows,
    bounds: tl.tensor,
    scoring: ScoreArgs,
    out: Rows,
    lse: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_row, span, kv_head = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(bounds + 2 * span), tl.load(bounds + 2 * span + 1)
    row, first = first_row + tl.arange(0, ROWS)[:, None], start + first_row // GROUP + 1
    token, head = start + row // GROUP, kv_head * GROUP + row % GROUP
    real = token < stop - 1
    queries = load_heads(query, token, head, HEAD_SIZE, real)
    ahead, log_sums = attend_exactly(
        queries, token, head, key, value, kv_head, first, stop, scoring, HEAD_SIZE, VALUE_SIZE, AHEAD=True
    )

    outputs, lse = row_pointers(out, token, head, VALUE_SIZE), lse + token * (tl.num_programs(2) * GROUP) + head
    causal, causal_lse = tl.load(outputs, real, 0.0).to(tl.float32), tl.load(lse, real, 0.0)
    share, log_sums = softmax.add_sinks(log_sums[:, None], causal_lse)  # it takes weight as a sink does
    tl.debug_barrier()  # other threads read the same lse
    tl.store(outputs, causal + (ahead - causal) * share, real)
    tl.store(lse, log_sums / LOG2_E, real)


_launch = Relauncher(lookahead_kernel)


def merge_lookahead(params: AttentionParams, bounds: torch.Tensor, longest: int) -> None:
    query, chunk, cache, _, scoring, out, lse, *_ = params
    assert chunk is not None
    rows = min(8192 // padded_size(cache.head_size), 64)
    grid = triton.cdiv(longest * params.group, rows), len(bounds), cache.kv_heads
    tensors = as_rows(query), *map(as_rows, chunk), bounds, scoring.args, as_rows(out), lse
    sizes = {"HEAD_SIZE": cache.head_size, "VALUE_SIZE": cache.value_size}
    _launch(grid, query.device, *tensors, GROUP=params.group, **sizes, ROWS=rows, num_stages=2)
