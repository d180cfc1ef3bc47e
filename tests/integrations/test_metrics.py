"""The counts behind our metrics. test_server.py reads them from a server, and features/ from two workers and NaNs."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend import AttentionLayer, LatentAttentionLayer, PagedBatch, StepPlanner
from fp4_backend.dense.decode.repair.counters import RepairCounters
from fp4_backend.dense.decode.repair.reference import repaired_tokens
from fp4_backend.integrations.vllm import metrics
from fp4_backend.integrations.vllm.metrics import collector
from tests.integrations.features.checkpoints import save_model
from tests.integrations.metric_runs import count_one_request
from tests.models import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.parametrize("latent", [False, True])
def test_an_append_counts_broken_rows_but_not_padding(latent, kernels):
    settings = {"max_requests": 1, "device": DEVICE, "options": {"kernels": kernels}}
    layer = LatentAttentionLayer(4, scale=1, **settings) if latent else AttentionLayer(4, 2, 64, **settings)
    ring = StepPlanner([layer]).ring
    cache, slots = layer.allocate_cache(1, ring), torch.tensor([0, 1, 2, 3, -1], device=DEVICE)
    for appends in 1, 2:
        keys, values = (
            torch.randn(5, *shape).bfloat16().to(DEVICE) for shape in ([(64,), (512,)] if latent else [(2, 64)] * 2)
        )
        values[1], values[4] = torch.nan, torch.nan
        values[3].view(-1)[7] = torch.inf
        layer.append(*((values, keys) if latent else (keys, values)), cache, slots)
        assert ring.broken_rows == appends * (2 if latent else 3)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(4, 5000)), min_size=1, max_size=3), st.integers(40, 6000))
def test_repairs_are_counted_as_the_reference_selects(requests, window):
    table = torch.arange(3 * 80).view(3, 80)[: len(requests)]
    counters, expected = RepairCounters(), 0
    counters.add(PagedBatch.from_lengths(*zip(*requests, strict=True), table), 1 / 16, 32, window)
    for queries, length in requests:
        position = torch.arange(max(0, length - queries - window + 1), length)
        marked = repaired_tokens(torch.randn(queries, 1, 1, len(position)), position, length - 32, 1 / 16)
        expected += len((position[marked[:, 0]] // 32).unique())
    assert counters.repaired == expected <= counters.old


def test_the_core_never_waits_for_its_workers_and_asks_once_a_second(monkeypatch):
    asked, clock = [], SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(collector, "time", clock)
    executor = SimpleNamespace(collective_rpc=lambda method, non_block: asked.append(Future()) or asked[-1])
    executor.get_kv_cache_layer_configs = list
    core = collector.Collector(executor, SimpleNamespace(has_unfinished_requests=lambda: True))
    assert core.collect() is None
    asked[0].set_result([{"pages_read": 1}, {"pages_read": 2}])
    assert (core.collect()["increments"], core.collect(), len(asked)) == ({"pages_read": 3}, None, 1)
    clock.monotonic = lambda: 1
    assert (core.collect(), core.collect(), len(asked)) == (None, None, 2)
    asked[1].set_result([{"pages_read": 5}, {"pages_read": 2}])
    assert core.collect()["increments"] == {"pages_read": 4}


def test_the_core_does_not_ask_workers_that_sleep():
    collected = []
    core = SimpleNamespace(model_executor=SimpleNamespace(is_sleeping=True))
    core.fp4_collector = SimpleNamespace(collect=lambda: collected.append(core.model_executor.is_sleeping))
    for core.model_executor.is_sleeping in True, False:
        metrics._step(lambda _: ({0: SimpleNamespace(scheduler_stats=object())}, False), core)
    assert collected == [False]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("options", "part", "whole", "counts"),
    [
        # Two chunks have 0 and 8 pages behind them, and two decodes 16. A quarter of those is 4.
        ({"preset": "sparse", "sparse_share": 0.25, "dense_below": 64}, "pages_read", "pages_cached", (2056, 4128)),
        # Two decodes have 32 old tiles, of which at least 8 are repaired.
        ({"preset": "accurate"}, "tiles_repaired", "tiles_repairable", (16, 64)),
    ],
)
def test_an_engine_counts_what_it_reads_and_repairs(engines, tmp_path, options, part, whole, counts):
    engine = {"additional_config": {"fp4_backend": options}, "max_model_len": 2048, "max_num_batched_tokens": 512}
    found = engines.run(count_one_request, model=save_model(tmp_path, max_position_embeddings=2048), engine=engine)
    assert (found[f"fp4_{part}"], found[f"fp4_{whole}"]) == counts
    assert found[f"fp4_{part}_share"] == counts[0] / counts[1]
