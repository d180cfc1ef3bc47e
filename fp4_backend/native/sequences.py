"""Attention whose two products both run on NVFP4 operands, for tensors that are in no cache."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from fp4_backend.common.checks import check_positive
from fp4_backend.common.device import device_for, is_capturing
from fp4_backend.common.scoring import NO_WINDOW, Scoring
from fp4_backend.native.ops import attend_to_sequences, check_support
from fp4_backend.native.plan import TERMS, Recipe, Repair
from fp4_backend.options import NATIVE_REPAIR, NATIVE_TERMS, Kernels

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_ROWS = 1 << 30  # tokens times heads

Shares = float | Sequence[float] | torch.Tensor


def fp4_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    repair: Shares = NATIVE_REPAIR,
    terms: int = NATIVE_TERMS,
    pv_repair: Shares | None = None,
    pv_terms: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    kernels: Kernels = "auto",
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention of [batch, token, head, dim] tensors. `k` and `v` may have fewer heads, and other tokens.

    `repair` is the share of key tiles, from 0 to 1, whose products get `terms` terms instead of one.
    It is one number, or one for each head; the heads of a group share the largest of theirs.
    `pv_repair` and `pv_terms` set the second product apart. Causal queries align with the last keys.

    `cu_seqlens` splits a batch of 1 into sequences, and `cu_seqlens_k` its keys where they differ.
    They are read on the host, so tensors on the CPU spare a wait. Queries past the last sequence, or
    with no keys, give zeros. `return_lse` adds the FP32 [batch, token, head] natural log-sum-exp.
    """
    _check_tensors(q, k, v)
    heads = q.shape[2], k.shape[2]
    pv_shares = _shares("repair", repair, *heads) if pv_repair is None else _shares("pv_repair", pv_repair, *heads)
    pv_terms = terms if pv_terms is None else pv_terms
    for name, count in ("terms", terms), ("pv_terms", pv_terms):
        if not isinstance(count, int) or count not in TERMS:
            raise ValueError(f"{name} must be 2, 3 or 4, not {count!r}; for one term, set the repair to 0")
    for name, offsets in ("cu_seqlens", cu_seqlens), ("cu_seqlens_k", cu_seqlens_k):
        if offsets is not None and not isinstance(offsets, torch.Tensor):
            raise ValueError(f"{name} must be an int32 or int64 tensor, not {type(offsets).__name__}")
    check_positive("scale", scale)
    recipe = _shares("repair", repair, *heads), terms, pv_shares, pv_terms, smooth_k
    out, lse = _operator(q, k, v, cu_seqlens, cu_seqlens_k, causal, scale, *recipe, kernels)
    return (out, lse) if return_lse else out


@torch.library.custom_op("fp4_backend::fp4_attention", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _operator(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    shares: Sequence[float],
    terms: int,
    pv_shares: Sequence[float],
    pv_terms: int,
    smooth_k: bool,
    kernels: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    choice = cast(Kernels, kernels)
    check_support(q.shape[3], device_for(q.device, choice), "use paged_attention, or PyTorch's attention")
    if is_capturing(q.device):
        raise ValueError("fp4_attention plans on the host, so a CUDA graph cannot capture it; call it outside")
    of_queries, of_keys = _offsets(q, k, cu_seqlens, cu_seqlens_k, causal)
    outputs, tokens = _allocate(q), int(of_queries[-1])
    out, lse = (whole.flatten(0, 1) for whole in outputs)
    out[tokens:], lse[tokens:] = 0, -torch.inf
    if not tokens:
        return outputs

    query, key, value = ((rows if rows.stride(3) == 1 else rows.contiguous()).flatten(0, 1) for rows in (q, k, v))
    recipe = Recipe(Repair(tuple(shares), terms), Repair(tuple(pv_shares), pv_terms), smooth_k)
    scoring = Scoring(scale or q.shape[3] ** -0.5, NO_WINDOW, None, None)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        attend_to_sequences(query, key, value, of_queries, of_keys, scoring, causal, recipe, out, lse, choice)
    return outputs


def _allocate(q: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


_operator.register_fake(_allocate)


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    for name, rows in ("q", q), ("k", k), ("v", v):
        if not isinstance(rows, torch.Tensor) or rows.dim() != 4:
            found = list(rows.shape) if isinstance(rows, torch.Tensor) else type(rows).__name__
            raise ValueError(f"{name} must be a [batch, tokens, heads, dim] tensor, not {found}")
        if rows.dtype not in DTYPES or rows.dtype != q.dtype or rows.device != q.device:
            raise ValueError(
                f"q, k and v must all be bfloat16, float16 or float32 on one device; "
                f"{name} is {rows.dtype} on {rows.device}, and q is {q.dtype} on {q.device}"
            )
        if rows.shape[0] * rows.shape[1] * rows.shape[2] > MAX_ROWS:
            raise ValueError(f"{name} has more than {MAX_ROWS} tokens times heads; split the batch")
    if k.shape != v.shape or k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        shapes = ", ".join([str(list(rows.shape)) for rows in (q, k, v)])
        raise ValueError(f"k and v must have one shape, with the batch and dim of q; the shapes are {shapes}")
    if not q.shape[2] or not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(f"q's heads must be a positive multiple of k's, not {q.shape[2]} and {k.shape[2]}")


def _shares(name: str, given: Shares, heads: int, kv_heads: int) -> list[float]:
    """One, or one for each KV head."""
    plain = given.tolist() if isinstance(given, torch.Tensor | np.ndarray | np.generic) else given
    shares: list[Any] = list(plain) if isinstance(plain, list | tuple) else [plain]
    if not all(isinstance(share, int | float) and not isinstance(share, bool) and 0 <= share <= 1 for share in shares):
        raise ValueError(f"{name} must be a share from 0 to 1, or a list of them, not {given!r}")
    if len(shares) != 1 and len(shares) != kv_heads and len(shares) != heads:  # torch.compile misjudges `in` on sizes
        raise ValueError(
            f"{name} has {len(shares)} shares; give one, or one for each of {heads} heads or {kv_heads} KV heads"
        )
    group = max(len(shares) // kv_heads, 1)
    return [float(max(shares[first : first + group])) for first in range(0, len(shares), group)]


def _offsets(
    q: torch.Tensor, k: torch.Tensor, of_queries: torch.Tensor | None, of_keys: torch.Tensor | None, causal: bool
) -> tuple[np.ndarray, np.ndarray]:
    if of_queries is None:
        if of_keys is not None:
            raise ValueError("cu_seqlens_k needs cu_seqlens, which splits the queries")
        queries, keys = (np.arange(len(q) + 1) * rows.shape[1] for rows in (q, k))
    else:
        if len(q) != 1:
            raise ValueError(f"with cu_seqlens the batch must be 1, not {len(q)}; join the sequences on axis 1")
        if of_keys is None and k.shape[1] != q.shape[1]:
            raise ValueError(f"q has {q.shape[1]} tokens and k has {k.shape[1]}; give cu_seqlens_k too")
        queries = _read_offsets("cu_seqlens", of_queries, q.shape[1])
        keys = queries if of_keys is None else _read_offsets("cu_seqlens_k", of_keys, k.shape[1])
        if len(keys) != len(queries):
            raise ValueError(f"cu_seqlens has {len(queries)} entries and cu_seqlens_k has {len(keys)}; they must agree")
    if causal and (np.diff(queries) > np.diff(keys)).any():
        raise ValueError("a causal sequence has more queries than keys; count the queries' own keys too")
    return queries, keys


def _read_offsets(name: str, offsets: torch.Tensor, tokens: int) -> np.ndarray:
    if offsets.dim() != 1 or not len(offsets) or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64 [sequences + 1], not {offsets.dtype} {list(offsets.shape)}")
    ends = offsets.cpu().numpy().astype(np.int64)
    if ends[0] or (np.diff(ends) < 0).any() or ends[-1] > tokens:
        raise ValueError(
            f"{name} must start at 0, never decrease and stay within {tokens}; give running sums of lengths"
        )
    return ends
