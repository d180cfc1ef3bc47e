"""What each layer benchmark promises: its method, its printed columns and the fields of its version 1 report."""

from typing import NamedTuple

import pytest

from fp4_backend.bench import fused_a, native, sparse
from fp4_backend.bench.harness.timing import Method
from fp4_backend.common.device import DeviceInfo

LAYER = "--heads 2 --kv-heads 1 --head-size 64"
DENSE = "heads attention peer peers"
DECODE = "shape tokens with_append_us plan_us contenders skipped"
PREFILL = """shape requests new_tokens cached_tokens flops calls_per_graph rounds contenders plan skipped
    fastest_bf16_peer speed_up speed_up_over_fastest speed_up_with_append
    eight_bit_speed_up eight_bit_speed_up_with_append"""
SPARSE = "phase shape dense flash_bf16 sparse dense_error full_share_errors skipped failures"
SPARSE_FIELDS = f"{DENSE} shares preset_share dense_below checked max_workspace_mib"
SPARSE_COLUMNS = "shape contender read us vs dense vs FA +append plan, GPU plan, host MiB"
SPARSE_ROW = "share share_read costs speed_up_over_dense speed_up_over_flash"
BY_BYTES = "microseconds terabytes_per_second relative_error setting"
BY_FLOPS = "microseconds teraflops relative_error setting settings_us"


class Promise(NamedTuple):
    kind: str
    method: Method
    columns: str
    fields: str
    result: str
    contender: str


PROMISES = {
    f"decode {LAYER} --shapes 1x8 --peers fa-bf16": Promise(
        "bench decode",
        Method(calls=None, rounds=15),
        "shape FP4, us TB/s even +append plan error FA BF16 FA BF16+write FA FP8 XQA FP8 FI NVFP4",
        f"{DENSE} repair_share residual_planes",
        f"""{DECODE} batch context attention_us terabytes_per_second flash_bf16_us flash_fp8_us relative_error
            uniform_us share_of_uniform""",
        BY_BYTES,
    ),
    "decode --mla --heads 2 --shapes 1x8 --peers": Promise(
        "bench decode mla",
        Method(calls=None, rounds=21, shuffled=True),
        "shape FP4, us TB/s +append plan error FlashMLA BF16 FA3 MLA BF16 FlashMLA FP8",
        "heads queries peers top_k",
        DECODE,
        BY_BYTES,
    ),
    f"prefill {LAYER} --shapes 1x9 --peers fa-bf16": Promise(
        "bench prefill",
        Method(calls=128, rounds=15, shuffled=True),
        "shape FP4 TFLOPS vs FA vs best grid streamed FA BF16 FA unpaged FI BF16 FA FP8 +append FA+write",
        DENSE,
        PREFILL,
        BY_FLOPS,
    ),
    f"native {LAYER} --shapes 1x9 --peers fa-bf16": Promise(
        "bench native",
        Method(calls=128, rounds=15, shuffled=True),
        "1x9 us TFLOPS vs best 16-bit error",
        f"{DENSE} shares terms emulated",
        PREFILL,
        BY_FLOPS,
    ),
    f"sparse {LAYER} --shapes 1x8 --shares 1": Promise(
        "bench sparse", Method(calls=None, rounds=15), SPARSE_COLUMNS, SPARSE_FIELDS, SPARSE, SPARSE_ROW
    ),
    f"sparse {LAYER} --shapes 1x9@8 --shares 1": Promise(
        "bench sparse",
        Method(128, 15, shuffled=True, captured=False),
        SPARSE_COLUMNS,
        SPARSE_FIELDS,
        SPARSE,
        SPARSE_ROW,
    ),
    "fused-a --shapes 32x256 --tokens 1 --peers cublas": Promise(
        "bench fused-a",
        Method(calls=64, rounds=15),
        "shape tokens ours, us TB/s waiting error cuBLAS's cuBLAS vLLM vLLM PDL vLLM FP8",
        "peers after_norm",
        "outputs depth tokens contenders skipped",
        BY_BYTES,
    ),
}


@pytest.mark.parametrize("command", PROMISES)
def test_a_command_keeps_its_method_columns_and_fields(command, clock, report_of, capsys, monkeypatch):
    monkeypatch.setattr(native, "describe", lambda _: DeviceInfo("H200", (9, 0), 132, 227 << 10))
    monkeypatch.setattr(fused_a, "why_matmul", lambda weight: None)
    monkeypatch.setattr(sparse, "time_fresh_plan", lambda make_plan: (30, 9))
    monkeypatch.setattr(sparse, "peak_bytes", lambda call: 0)
    promise, report = PROMISES[command], report_of(*command.split())
    assert (report["report"], report["version"], clock.methods) == (promise.kind, 1, [promise.method])
    assert promise.columns.split() in map(str.split, capsys.readouterr().out.splitlines())
    assert set(report) == {"report", "version", "device", "versions", "results", *promise.fields.split()}
    (result,) = report["results"]
    assert set(result) == set(promise.result.split())
    contenders = result.get("sparse") or result["contenders"].values()
    assert set(map(frozenset, contenders)) == {frozenset(promise.contender.split())}
