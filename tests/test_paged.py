import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp4_backend import (
    LatentCache,
    PagedBatch,
    PagedCache,
    RingIndex,
    TaskList,
    latent_append,
    paged_append,
    paged_attention,
    plan_decode,
    plan_ring,
)
from tests.steps import DEVICE, Sequences, moved


@pytest.fixture
def step():
    return Sequences([10]).step([10])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda step: {"query": step.query.float()}, "must be bfloat16 or float16"),
        (lambda step: {"query": step.query[:, :3]}, "a multiple of 2 heads"),
        (lambda step: {"query": step.query[:9]}, r"must have shape \[10, 4, 64\]"),
        (lambda step: {"query": step.query.repeat(1, 1, 2)[..., ::2]}, "must be contiguous"),
        (
            lambda step: {"query": step.query.repeat(2, 1, 1)},
            "query has 20 tokens, but the batch's query_lens sum to 10",
        ),
        (lambda step: {"key": step.key}, "both key and value"),
        (lambda step: {"key": step.key.half(), "value": step.value}, "key is torch.float16"),
        (lambda step: {"out": step.query.to("meta")}, "out is on meta"),
        (lambda step: {"lse": torch.empty(4, 10)}, r"lse must be contiguous float32 \[10, 4\]"),
        (lambda step: {"window": 0}, "window must be positive"),
        (lambda step: {"scale": float("nan")}, "scale must be positive"),
        (lambda step: {"sinks": torch.zeros(2)}, r"sinks must be contiguous floating-point \[4\]"),
        (lambda step: {"alibi_slopes": torch.zeros(4).half()}, r"alibi_slopes must be contiguous float32 \[4\]"),
        (
            lambda step: {"alibi_slopes": torch.zeros(4), "cache": Sequences([10], residual_planes="keys").cache},
            "do not work with repair",
        ),
        (lambda step: {"kernels": "cuda"}, "valid values: 'auto', 'triton'"),
        (lambda step: {"batch": replace(step.batch, kv_lens=step.batch.kv_lens.long())}, "kv_lens must be"),
        (lambda step: {"batch": PagedBatch.from_lengths([1], [1], torch.tensor([[7]]))}, "page 7, but the cache has 1"),
    ],
)
def test_bad_attention_arguments_are_named(step, change, message):
    with pytest.raises(ValueError, match=message):
        paged_attention(**{"query": step.query, "cache": step.cache, "batch": step.batch, **change(step)})


def test_bad_appends_are_named(step):
    with pytest.raises(ValueError, match=r"value must have shape \[10, 2, 64\]"):
        paged_append(step.key, step.value[:, :1], step.cache, step.batch)
    with pytest.raises(ValueError, match=r"slots must be contiguous torch\.int64"):
        paged_append(step.key, step.value, step.cache, replace(step.batch, slots=step.batch.slots.int()))
    with pytest.raises(ValueError, match="page 7, but the cache has 1"):
        paged_append(step.key, step.value, step.cache, PagedBatch.from_lengths([1], [1], torch.tensor([[7]])))
    with pytest.raises(ValueError, match="key has 10 tokens, but the batch's query_lens sum to 9"):
        paged_append(step.key, step.value, step.cache, PagedBatch.from_lengths([9], [9], torch.tensor([[0]])))


@pytest.mark.parametrize(
    ("query_lens", "kv_lens", "table", "twice"),
    [
        ([1, 1], [5, 9], [[1, 0], [1, 0]], 1),
        ([70, 0], [70, 0], [[2, 2], [0, 0]], 2),
        ([1, 10], [65, 74], [[0, 1], [0, 2]], None),
        ([64, 1], [64, 65], [[0, 0], [0, 1]], None),
    ],
    ids=["by two requests", "by one request", "a shared prefix", "a prefix that another writes"],
)
def test_a_page_is_written_once_a_step(query_lens, kv_lens, table, twice):
    ring, batch = RingIndex.allocate(2), PagedBatch.from_lengths(query_lens, kv_lens, torch.tensor(table))
    cache, latents = PagedCache.allocate(3, 1, 64, ring), LatentCache.allocate(3, ring)
    rows = torch.randn(batch.num_tokens, 1, 576).bfloat16()
    for append in (
        lambda: paged_append(rows[..., :64], rows[..., :64], cache, batch),
        lambda: latent_append(rows[:, 0, :512], rows[:, 0, 512:], latents, batch),
    ):
        with nullcontext() if twice is None else pytest.raises(ValueError, match=f"writes page {twice} twice"):
            append()
    assert cache.pages.any() == latents.pages.any() == (twice is None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"host_query_offsets": [1, 4, 10]}, "must start at 0 and never fall"),
        ({"host_query_offsets": [0, 11, 10]}, "must start at 0 and never fall"),
        ({"query_offsets": [0, 4, 9]}, "query_offsets differs from the host_query_offsets"),
        ({"host_kv_lens": [3, 6]}, "request 0 has 4 queries, so its kv_len cannot be 3"),
        ({"kv_lens": [4, 5]}, "request 1 has 6 queries, so its kv_len cannot be 5"),
        ({"kv_lens": [4, 7]}, "kv_lens exceeds host_kv_lens"),
        ({"kv_lens": [4, 70], "host_kv_lens": [4, 70]}, "has room for 64"),
        ({"page_table": [[1], [0]]}, "slots differs from where page_table and kv_lens put"),
        ({"page_table": [[0], [0]], "slots": [*range(4), *range(6)]}, "writes page 0 twice"),
    ],
)
def test_buffers_on_the_cpu_must_agree_with_each_other(change, message):
    buffers = {"host_query_offsets": [0, 4, 10], "query_offsets": [0, 4, 10], "kv_lens": [4, 6], "host_kv_lens": [4, 6]}
    buffers |= {"page_table": [[0], [1]], "slots": [*range(4), *range(64, 70)]}
    cache, rows = PagedCache.allocate(2, 1, 64, RingIndex.allocate(2)), torch.randn(12, 1, 64).bfloat16()

    def append(given):
        tensors = {
            name: torch.tensor(x, dtype=torch.int64 if name == "slots" else torch.int32) for name, x in given.items()
        }
        paged_append(rows, rows, cache, PagedBatch.from_offsets(**tensors, max_kv_len=64))

    append(buffers)
    with pytest.raises(ValueError, match=message):
        append(buffers | change)


def test_scales_keep_large_value_channels_from_drowning_the_others():
    sizes = torch.ones(1, 64).index_fill(1, torch.tensor([5, 18, 40, 63]), 32)
    batch, (query, key, value) = (
        PagedBatch.from_lengths([64], [64], torch.tensor([[0]])),
        torch.randn(3, 64, 1, 64).half(),
    )

    def attend(values, scales):
        cache = PagedCache.allocate(1, 1, 64, RingIndex.allocate(1), value_smoothing=scales)
        assert cache.refit_keys
        paged_append(key, values, cache, batch)
        return paged_attention(query, cache, batch).float()

    plain, stretched = attend(value, None), (value * sizes).half()
    torch.testing.assert_close(attend(stretched, sizes) / sizes, plain, atol=1e-3, rtol=0)
    assert (attend(stretched, None) / sizes - plain).norm() > 0.3 * plain.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 3}, "positive multiple of kv_heads, not 3 and 2"),
        ({"kv_heads": 0}, "positive multiple of kv_heads"),
        ({"head_size": 96}, "head size 96 is not supported"),
        ({"window": 1.5}, "window must be a whole number"),
        ({"tasks": TaskList.allocate(1)}, "at least 2 requests on cpu"),
        ({"tasks": TaskList.allocate(2, device="meta")}, "at least 2 requests on cpu"),
    ],
)
def test_bad_plans_are_named(change, message):
    batch = PagedBatch.from_lengths([1, 1], [1, 1], torch.tensor([[0], [1]]))
    with pytest.raises(ValueError, match=message):
        plan_decode(batch, **{"heads": 4, "kv_heads": 2, "head_size": 64, **change})


def test_bad_caches_are_named(step):
    with pytest.raises(ValueError, match="head size 96 is not supported"):
        PagedCache.allocate(1, 1, 96, step.cache.ring)
    with pytest.raises(ValueError, match=r"pages must be uint8 \[pages, KV heads, 9856\]"):
        replace(step.cache, head_size=128, value_size=128)
    with pytest.raises(ValueError, match="residuals must be"):
        replace(step.cache, ring=RingIndex.allocate(2))
    with pytest.raises(ValueError, match=r"smoothing must be contiguous float32 \[2, 64\]"):
        replace(step.cache, smoothing=torch.ones(64))
    for scale in 0, -1, 1000, torch.nan:
        with pytest.raises(ValueError, match="between 1/256 and 256"):
            PagedCache.allocate(1, 1, 64, step.cache.ring, smoothing=torch.full((1, 64), float(scale)))
    with pytest.raises(ValueError, match="2 requests do not fit a ring of 1"):
        plan_ring(step.cache.ring, PagedBatch.from_lengths([1, 1], [1, 1], torch.tensor([[0], [1]])))


@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.parametrize("requests", [0, 1])
def test_an_empty_step_does_nothing(step, kernels, requests):
    cache, query, key = (moved(x, DEVICE) for x in (step.cache, step.query[:0], step.key[:0]))
    batch = PagedBatch.from_lengths([0] * requests, [0] * requests, step.batch.page_table[:requests].to(DEVICE))
    plan_ring(cache.ring, batch, kernels=kernels)
    paged_append(key, key, cache, batch, kernels=kernels)
    assert paged_attention(query, cache, batch, kernels=kernels).shape == (0, 4, 64)
    assert torch.equal(cache.pages.cpu(), step.cache.pages)


def test_the_documented_examples_run_without_vllm_or_kernels():
    manual = (Path(__file__).parents[1] / "docs/library.md").read_text()
    examples = "".join(re.findall(r"```python\n(.*?)```", manual, re.S))
    script = f"""
import sys, fp4_backend
assert not {{"torch", "vllm", "triton"}} & set(sys.modules)
{examples}
assert out.shape == query.shape and out.isfinite().all() and "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
