"""One layer's decode attention beside vLLM's FlashAttention, on the same keys, values and pages."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from fp4_backend import formats
from fp4_backend.bench.timing import Contender, copies_to_overflow_l2, median_microseconds
from fp4_backend.cache import PagedCache, RingIndex
from fp4_backend.integrations.vllm import names
from fp4_backend.metadata.varlen import PagedBatch
from fp4_backend.ops.paged import paged_append, paged_attention, plan_ring

HEADER = (
    f"{'batch x context':>16} {'FP4, us':>9} {'TB/s':>5} {'+ append':>9} {'plan':>5} "
    f"{'FA BF16':>9} {'speed-up':>8} {'FA FP8':>9} {'speed-up':>8} {'error':>6}"
)


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int

    def __post_init__(self) -> None:
        formats.check_head_size(self.size)
        if self.query % self.kv:
            raise ValueError(f"--heads {self.query} must be a multiple of --kv-heads {self.kv}")


@dataclass(frozen=True)
class DecodeResult:
    batch: int
    context: int
    attention_us: float  # from the unrotated query to the output, every launch counted
    with_append_us: float
    plan_us: float  # once a step, for all layers
    terabytes_per_second: float
    flash_bf16_us: float
    flash_fp8_us: float | None  # FlashAttention-3 only
    relative_error: float  # from FlashAttention's BF16 output; Gaussian values give about 0.11

    def render(self) -> str:
        peers = " ".join(
            f"{time:9.1f} {time / self.attention_us:7.2f}x" if time else f"{'-':>9} {'-':>8}"
            for time in (self.flash_bf16_us, self.flash_fp8_us)
        )
        return (
            f"{f'{self.batch} x {self.context}':>16} {self.attention_us:9.1f} {self.terabytes_per_second:5.2f} "
            f"{self.with_append_us:9.1f} {self.plan_us:5.1f} {peers} {self.relative_error:6.3f}"
        )


def flash_attention_version() -> int:
    if not torch.cuda.is_available():
        raise ValueError("bench decode times GPU kernels, and no GPU was found; `fp4-backend doctor` says more")
    return 3 if torch.cuda.get_device_capability()[0] == 9 else 2


def bench_decode(requests: int, context: int, heads: Heads) -> DecodeResult:
    try:
        with torch.device("cuda"):
            return _bench(requests, context, heads)
    except torch.OutOfMemoryError:
        raise ValueError(f"{requests} x {context} does not fit this GPU's free memory; pass smaller --shapes") from None


def served_cache(num_pages: int, heads: Heads, requests: int) -> PagedCache:
    """With the work that the default preset does. Gaussian keys have no outliers, so their scales are 1."""
    ring, scales = RingIndex.allocate(requests, device="cuda"), torch.ones(heads.kv, heads.size, device="cuda")
    return PagedCache.allocate(num_pages, heads.kv, heads.size, ring, smoothing=scales, refit_keys=True)


def _bench(requests: int, context: int, heads: Heads) -> DecodeResult:
    torch.manual_seed(0)
    num_pages = requests * -(-context // formats.PAGE_TOKENS)
    table = torch.randperm(num_pages, dtype=torch.int32).view(requests, -1)
    plain = torch.randn(2, num_pages, formats.PAGE_TOKENS, heads.kv, heads.size, dtype=torch.bfloat16)
    query = torch.randn(requests, heads.query, heads.size, dtype=torch.bfloat16)
    prefill = PagedBatch.from_lengths([context - 1] * requests, [context - 1] * requests, table)
    batch = PagedBatch.from_lengths([1] * requests, [context] * requests, table)

    cache = served_cache(num_pages, heads, requests)
    for step in prefill, batch:
        key, value = plain.flatten(1, 2)[:, step.slots]
        plan_ring(cache.ring, step)
        paged_append(key, value, cache, step)
    copies = copies_to_overflow_l2(cache.pages.numel())
    caches = [replace(cache, pages=cache.pages.clone(), residuals=cache.residuals.clone()) for _ in range(copies)]

    def attend(cache: PagedCache) -> torch.Tensor:
        return paged_attention(query, cache, batch)

    def append_and_attend(cache: PagedCache) -> torch.Tensor:
        paged_append(key, value, cache, batch)
        return attend(cache)

    exact = _flash_attention(query, batch, 0, plain).float()
    relative_error = ((attend(cache) - exact).norm() / exact.norm()).item()
    on_hopper = flash_attention_version() == 3
    bf16 = _flash_contenders(query, plain, batch, torch.bfloat16)
    fp8 = _flash_contenders(query, plain, batch, torch.float8_e4m3fn) if on_hopper else {}
    ours: dict[str, Contender] = {
        "attention": (attend, caches),
        "with append": (append_and_attend, caches),
        "plan": (partial(plan_ring, batch=batch), [cache.ring]),
    }
    times = median_microseconds(ours | bf16 | fp8)
    return DecodeResult(
        batch=requests,
        context=context,
        attention_us=times["attention"],
        with_append_us=times["with append"],
        plan_us=times["plan"],
        terabytes_per_second=requests * context * heads.kv * formats.token_bytes(heads.size) / times["attention"] / 1e6,
        flash_bf16_us=min(times[name] for name in bf16),
        flash_fp8_us=min((times[name] for name in fp8), default=None),
        relative_error=relative_error,
    )


def _flash_contenders(
    query: torch.Tensor, plain: torch.Tensor, batch: PagedBatch, dtype: torch.dtype
) -> dict[str, Contender]:
    """With its automatic split, and with the 32 that vLLM uses under CUDA graphs."""
    caches = [plain.to(dtype, copy=True) for _ in range(copies_to_overflow_l2(plain.numel() * dtype.itemsize))]
    return {
        f"{dtype} in {splits} splits": (partial(_flash_attention, query.to(dtype), batch, splits), caches)
        for splits in ((0, 32) if flash_attention_version() == 3 else (0,))
    }


def _flash_attention(query: torch.Tensor, batch: PagedBatch, splits: int, cache: torch.Tensor) -> torch.Tensor:
    return names.flash_attn_varlen_func(
        query,
        cache[0],
        cache[1],
        max_seqlen_q=1,
        cu_seqlens_q=batch.query_offsets,
        max_seqlen_k=batch.max_kv_len,
        seqused_k=batch.kv_lens,
        causal=True,
        block_table=batch.page_table,
        fa_version=flash_attention_version(),
        num_splits=splits,
    )
