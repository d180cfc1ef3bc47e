"""Attention to a step's own keys and values, as the model gave them."""

import triton
import triton.language as tl

from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.mask import is_visible
from fp4_backend.common.kernels.rows import Rows, load_heads
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.common.scoring import ScoreArgs


@triton.jit
def attend_exactly(
    queries: tl.tensor,
    own_token: tl.tensor,
    head: tl.tensor,
    key: Rows,
    value: Rows,
    kv_head: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    scoring: ScoreArgs,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output and the log-sum-exp, over the tokens `first:stop` that each row sees.

    `own_token` and `head` are columns. A row sees its window, or with `AHEAD` all that follows its own token.
    """
    TOKENS: tl.constexpr = min(8192 // queries.shape[1], 64)
    unit = scoring.scale if scoring.soft_cap is None else 1.0
    output, row_max, totals = softmax.start(queries.shape[0], VALUE_SIZE)
    for start in range(first, stop, TOKENS):
        token = start + tl.arange(0, TOKENS)
        read, age = tl.minimum(token, stop - 1)[:, None], own_token - token[None, :]
        keys = load_heads(key, read, kv_head, HEAD_SIZE)
        values = load_heads(value, read, kv_head, VALUE_SIZE)
        scores = softmax.product(queries, keys.T, None)
        if scoring.soft_cap is not None:
            scores = softmax.cap_scores(scores * scoring.scale, scoring.soft_cap)
        if scoring.slopes is not None:
            scores -= softmax.load_slopes(scoring.slopes, head) / unit * age
        visible = (age < 0) & (token < stop)[None, :] if AHEAD else is_visible(age, scoring.window)
        scores = tl.where(visible, scores, MINUS_INFINITY)
        output, row_max, totals = softmax.add_values(output, row_max, totals, scores, values, unit)
    inverse, log_sums = softmax.normalize(totals, row_max * unit)
    return output * inverse[:, None], log_sums
