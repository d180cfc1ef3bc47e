"""`bench prefill`. Without a GPU, PyTorch stands in for the peers and a table for the clock."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fp4_backend.bench import ours, prefill
from fp4_backend.bench.labels import PREFILL_PEERS
from fp4_backend.bench.peers import flash_infer
from fp4_backend.bench.shapes import PrefillShape
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.cli import main
from tests.bench import stand_ins

HEADS = Heads(4, 2, 64)
LAYER = ["--heads", "4", "--kv-heads", "2", "--head-size", "64"]
TIMES = {"fp4": 10, "fp4-grid": 11, "fp4-streamed": 12, "fp4-append": 20, "fa-bf16": 15, "fa-bf16-write": 25}
TIMES |= {"fa-unpaged": 13, "fa-fp8": 8, "flashinfer": 14, "fa-fp8-write": 18, "flashinfer-fp8": 17}


def measure(shape, attention, peers=PREFILL_PEERS, heads=HEADS):
    return prefill.Prefill(heads, attention, peers).measure(PrefillShape.parse(shape))


@pytest.fixture
def on_the_cpu(monkeypatch, clock):
    """FlashAttention's unsplit setting is its fastest."""
    clock.time_of = lambda name, setting: TIMES[name] + ("splits" in setting or "," in setting)
    monkeypatch.setattr(flash_infer, "_WORKSPACE_BYTES", 16)
    peer = SimpleNamespace(BatchPrefillWithPagedKVCacheWrapper=stand_ins.FlashInferPrefill)
    monkeypatch.setitem(sys.modules, "flashinfer", peer)
    monkeypatch.setitem(sys.modules, "cudnn", None)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("attention", [Attention(), Attention(window=70, soft_cap=2.0), Attention(sinks=True)])
def test_ours_and_its_peers_get_the_same_work(attention):
    result = measure("1x20+1x90@300+2x9-40@128", attention)
    errors = {name: found["relative_error"] for name, found in result["contenders"].items()}
    missing = {"flashinfer", "flashinfer-fp8"} if attention.sinks else set()
    assert (set(TIMES) - set(errors), set(result["skipped"])) == (missing, missing | {"cudnn-fp8"})
    assert max(errors.get(name, 0) for name in ("fa-bf16", "fa-bf16-write", "fa-unpaged", "flashinfer")) < 1e-3
    assert 0.01 < errors["fa-fp8"] < 0.1
    assert all(errors[name] == pytest.approx(errors["fa-fp8"]) for name in {"fa-fp8-write", "flashinfer-fp8"} - missing)
    assert all(0.01 < errors[name] < 0.15 for name in ("fp4", "fp4-grid", "fp4-streamed", "fp4-append"))
    assert (result["requests"], result["cached_tokens"]) == (4, 556)


@pytest.mark.parametrize("window", [None, 1, 70, 1000])
def test_only_visible_pairs_count_as_work(window):
    lengths, query_lens = [20, 100, 390, 90], [20, 100, 90, 50]
    pairs = sum(
        min(position + 1, window or length)
        for length, queries in zip(lengths, query_lens, strict=True)
        for position in range(length - queries, length)
    )
    assert Workload.draw(lengths, HEADS, Attention(window=window), "cpu", query_lens).flops == pairs * 4 * 4 * 64


@pytest.mark.usefixtures("on_the_cpu")
def test_each_of_ours_gets_its_own_plan_and_planning_is_timed(monkeypatch, report_of, capsys):
    log = []

    def plan(batch, *layer, window, balance=True, bits=16):
        assert (layer, window) == ((4, 2, 64), 50)
        return SimpleNamespace(balance=balance, bits=16, prefill=SimpleNamespace(imbalance=lambda: 1.25))

    def attend(query, cache, batch, *, prefill_plan, out, **_):
        log.append((prefill_plan and prefill_plan.balance, batch.host_lengths is not None))
        return out

    def timer(call, prepare, head_start=0, wait=True):
        return (30 if prepare is prefill.forget_prefill_plans else 2) + (head_start > 30) - (not wait)

    monkeypatch.setattr(ours, "plan_prefill", plan)
    monkeypatch.setattr(ours, "paged_attention", attend)
    monkeypatch.setattr(ours, "paged_append", lambda *_: log.append("append"))
    monkeypatch.setattr(prefill, "host_microseconds", timer)
    monkeypatch.setattr(prefill, "device_microseconds", timer)
    (result,) = report_of("prefill", "--shapes", "1x20@80", *LAYER, "--window", 50, "--peers")["results"]
    assert list(result["contenders"]) == ["fp4", "fp4-grid", "fp4-append", "fp4-streamed"]
    assert log[2:] == [(True, True), (False, True), "append", (True, True), (None, False)]  # after filling the cache
    assert result["plan"] == {"imbalance": 1.25, "host_us": 30, "busy_host_us": 29, "repeat_host_us": 2, "gpu_us": 31}
    assert capsys.readouterr().out.split()[-6:] == ["1x20@80", "1.250", "30.0", "29.0", "2.0", "31.0"]


@pytest.mark.usefixtures("on_the_cpu")
def test_eight_bits_are_timed_where_a_plan_takes_them(monkeypatch, report_of, capsys):
    monkeypatch.setattr(ours, "plan_prefill", lambda *_, bits=16, **__: SimpleNamespace(bits=bits, prefill=None))
    monkeypatch.setattr(ours, "paged_attention", lambda *_, prefill_plan, out, **__: out.fill_(prefill_plan.bits))
    monkeypatch.setattr(prefill, "_plan_cost", lambda step: None)
    monkeypatch.setitem(TIMES, "fp4-8bit", 5)
    monkeypatch.setitem(TIMES, "fp4-8bit-append", 10)
    (result,) = report_of("prefill", "--shapes", "1x20", *LAYER, "--peers", "fa-bf16", "fa-fp8-write")["results"]
    errors = {name: found["relative_error"] for name, found in result["contenders"].items()}
    assert errors["fp4-8bit"] == errors["fp4-8bit-append"] < errors["fp4"]
    assert "1x20 0 3.00x 2.50x 5.0 10.0 18.0 - -" in " ".join(capsys.readouterr().out.split())


@pytest.mark.usefixtures("on_the_cpu")
def test_only_a_prefix_is_read_from_copies_that_overflow_l2(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(L2_cache_size=1000))
    fresh, cached = (Workload.draw([length], HEADS, Attention(), "cpu", [20]) for length in (20, 21))
    assert (fresh.prefill_copies(2000), cached.prefill_copies(2000)) == (1, 4)


@pytest.mark.usefixtures("on_the_cpu")
def test_on_long_calls_only_the_baseline_tries_every_setting_and_nothing_is_streamed(monkeypatch):
    monkeypatch.setattr(prefill, "_FLOPS_PER_MICROSECOND", 1)
    monkeypatch.setattr(prefill, "_MAX_STREAMED_TOKENS", 19)
    result = measure("2x10@64", Attention())
    tried = {name: len(found["settings_us"]) for name, found in result["contenders"].items() if name.startswith("fa")}
    assert tried == {"fa-bf16": 4, "fa-bf16-write": 2, "fa-unpaged": 2, "fa-fp8": 2, "fa-fp8-write": 2}
    assert (result["calls_per_graph"], result["rounds"], "fp4-streamed" in result["contenders"]) == (1, 3, False)


@pytest.mark.usefixtures("on_the_cpu")
def test_the_command_reports_and_outlives_a_peer(report_of, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    report = report_of("prefill", "--shapes", "2x64", "1x16@1K", *LAYER)
    out, err = capsys.readouterr()
    assert err.count("FI BF16: ") == 1
    header, fresh, cached = out.splitlines()[3:6]
    assert len(header) == len(fresh) == len(cached)
    assert max(map(len, out.splitlines()[1:])) <= 120
    assert " ".join(fresh.split()) == "2x64 10.0 0 1.50x 1.30x 11.0 - 15.0 13.0 - 8.0 20.0 25.0"
    assert " ".join(cached.split()) == "1x16@1k 10.0 2 1.50x 1.30x 11.0 12.0 15.0 13.0 - 8.0 20.0 25.0"
    assert (report["report"], report["version"], report["peer"]) == ("bench prefill", 1, "FlashAttention-3")
    row = report["results"][1]
    assert (row["new_tokens"], row["cached_tokens"], row["plan"]) == (16, 1024, None)
    assert (row["fastest_bf16_peer"], row["speed_up_with_append"]) == ("fa-unpaged", 1.25)
    assert row["contenders"]["fa-bf16"]["setting"] == "unsplit"
    assert row["contenders"]["fp4"]["teraflops"] == pytest.approx(row["flops"] / 10e-6 / 1e12)


@pytest.mark.usefixtures("on_the_cpu")
def test_ours_runs_alone_and_a_shape_too_large_is_refused_first(capsys):
    assert main(["bench", "prefill", "--shapes", "1x9", *LAYER, "--peers"]) == 0
    assert " ".join(capsys.readouterr().out.splitlines()[4].split()) == "1x9 10.0 0 - - 11.0 - - - - - 20.0 -"
    assert main(["bench", "prefill", "--shapes", "1x9", "8x9@128k", *LAYER, "--peers"]) == 1
    refusal = "fp4-backend: 8x9@128k does not fit this GPU's free memory; pass smaller --shapes\n"
    assert capsys.readouterr() == ("", refusal)


@pytest.mark.gpu
def test_on_a_gpu_ours_computes_what_flash_attention_does():
    result = measure("1x300+2x100@1000", Attention(), ["fa-bf16", "fa-unpaged"], Heads(4, 2, 128))
    assert not result["skipped"]
    for name, found in result["contenders"].items():
        assert found["relative_error"] < (0.15 if "fp4" in name else 0.01)
