"""One layer's prefill attention beside FlashAttention-3: fresh prompts, and a chunk behind a long prefix."""

import json

import torch

from fp4_backend import PagedBatch, paged_append, paged_attention, plan_ring
from fp4_backend.bench.decode import Heads, served_cache
from fp4_backend.bench.timing import median_microseconds
from fp4_backend.formats import PAGE_TOKENS
from fp4_backend.integrations.vllm.names import flash_attn_varlen_func

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
SHAPES = (0, 2048), (0, 8192), (32768, 2048)  # cached tokens, new tokens


def measure(prefix: int, chunk: int) -> dict[str, float]:
    length = prefix + chunk
    table = torch.arange(length // PAGE_TOKENS, dtype=torch.int32)[None]
    keys, values = torch.randn(2, length, KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16)
    query = torch.randn(chunk, HEADS, HEAD_SIZE, dtype=torch.bfloat16)
    cache = served_cache(table.numel(), Heads(HEADS, KV_HEADS, HEAD_SIZE), requests=1)
    paged_append(keys, values, cache, PagedBatch.from_lengths([prefix], [prefix], table))
    batch = PagedBatch.from_lengths([chunk], [length], table)
    plan_ring(cache.ring, batch)
    key, value = keys[prefix:], values[prefix:]
    pages = keys.unflatten(0, (-1, PAGE_TOKENS)), values.unflatten(0, (-1, PAGE_TOKENS))
    peer = {"seqused_k": batch.kv_lens, "block_table": table, "causal": True, "fa_version": 3}
    calls = {
        "append_us": lambda _: paged_append(key, value, cache, batch),
        "attention_us": lambda _: paged_attention(query, cache, batch, key=key, value=value),
        "flash_bf16_us": lambda _: flash_attn_varlen_func(query, *pages, chunk, batch.query_offsets, length, **peer),
    }
    return {"prefix": prefix, "chunk": chunk} | median_microseconds(
        {name: (call, [None]) for name, call in calls.items()}
    )


if __name__ == "__main__":
    with torch.device("cuda"):
        print(json.dumps([measure(*shape) for shape in SHAPES], indent=2))
