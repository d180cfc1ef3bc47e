import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp4_backend import (
    PagedBatch,
    PagedCache,
    RingIndex,
    TaskList,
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
        replace(step.cache, head_size=128)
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
    manual = (Path(__file__).parents[2] / "docs/library.md").read_text()
    examples = "".join(re.findall(r"```python\n(.*?)```", manual, re.S))
    script = f"""
import sys, fp4_backend
assert not {{"torch", "vllm", "triton"}} & set(sys.modules)
{examples}
assert out.shape == query.shape and out.isfinite().all() and "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
