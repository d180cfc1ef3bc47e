import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
import torch

from fp4_backend.cache.formats import HEAD_SIZES
from fp4_backend.common.device import DeviceInfo
from fp4_backend.mla.fused_a.settings import fused_a_settings
from tests.compile_kernels import SHARED_MEMORY

CORES = len(os.sched_getaffinity(0))
TARGETS = [(capability, head_size) for capability in SHARED_MEMORY for head_size in HEAD_SIZES]
# A target takes half a minute: keep every head size and the tightest fits. The native targets add Blackwell.
if CORES < 4:
    TARGETS = [(80, 64), (89, 128), (89, 256), (90, 128), (90, 256)]


SPARSE_TARGETS = TARGETS if CORES >= 4 else [(89, 128), (90, 128)]
REPAIR_TARGETS = [(*target, planes) for target in TARGETS for planes in ("keys", "both")]
NATIVE_TARGETS = [(capability, head_size) for capability in (90, 100, 120) for head_size in (64, 128)]
if CORES < 4:
    REPAIR_TARGETS, NATIVE_TARGETS = [(89, 256, "both")], [(100, 128), (120, 128)]
LATENT_TARGETS = [(capability, heads) for capability in SHARED_MEMORY for heads in (16, 128)]
if CORES < 4:
    LATENT_TARGETS = [(89, 20), (90, 32)]
WORKERS_THAT_FIT = {16: [3, 2, 1], 32: [2, 1], 128: [1]}  # a multiprocessor, for each width of the latent decode
BLOCK_SCALED_MMA = {
    100: "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale",
    120: "m16n8k64.row.col.kind::mxf4nvf4.block_scale",
}
MOST_SPILLED_BYTES = {90: 512, 100: 0, 120: 512}  # docs/native.md has today's


def compile_in_a_process(capability, head_size, *modes):
    """Triton decides at import whether it interprets or compiles."""
    return subprocess.run(
        [sys.executable, "-m", "tests.compile_kernels", str(capability), str(head_size), *modes],
        env={**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def compilations():
    pool = ThreadPoolExecutor(min(CORES, 8))
    targets = [*TARGETS, *((*target, "sparse") for target in SPARSE_TARGETS)]
    targets += [*REPAIR_TARGETS, *((*target, "native", "plain") for target in NATIVE_TARGETS)]
    targets += [(*target, "latent") for target in LATENT_TARGETS]
    yield {target: pool.submit(compile_in_a_process, *target) for target in targets}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize(("capability", "head_size"), TARGETS)
def test_every_kernel_compiles_within_shared_memory(compilations, capability, head_size):
    process = compilations[capability, head_size].result()
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    expected = {"plan_ring_kernel", "append_kernel", "streaming_kernel", "combine_kernel"}
    expected |= {"plan_decode_kernel", "decode_kernel", "decode_combine_kernel", "plan_prefill_kernel"}
    expected |= {
        "unpack_kernel",
        "prefill_combine_kernel",
        "prefill_kernel" if capability == 90 else "portable_prefill_kernel",
    }
    assert {kernel["name"] for kernel in kernels} == expected
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize(("capability", "head_size"), SPARSE_TARGETS)
def test_the_sparse_kernels_compile_within_shared_memory(compilations, capability, head_size):
    process = compilations[capability, head_size, "sparse"].result()
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    expected = {"summarize", "shorten", "page_scores", "top_pages", "decode", "block_csr_locate", "block_csr_sort"}
    expected |= {"decode_scores", "unpack_selected", "key_pass", "combine"}
    expected |= {"selected_pages" if capability == 90 and head_size <= 128 else "query_pass"}
    assert {kernel["name"].removesuffix("_kernel") for kernel in kernels} >= expected
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize(("capability", "head_size", "planes"), REPAIR_TARGETS)
def test_the_repair_kernels_compile_within_shared_memory(compilations, capability, head_size, planes):
    process = compilations[capability, head_size, planes].result()
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    assert {kernel["name"] for kernel in kernels} >= {"decode_kernel", "top_tiles_kernel", "repair_kernel"}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize(("capability", "head_size"), NATIVE_TARGETS)
def test_all_fp4_attention_compiles_to_block_scaled_mmas(compilations, record_property, capability, head_size):
    process = compilations[capability, head_size, "native", "plain"].result()
    assert process.returncode == 0, process.stderr
    kernels = {kernel["name"].removesuffix("_kernel"): kernel for kernel in json.loads(process.stdout)}
    assert set(kernels) >= {"native_smoothing", "pack_queries", "pack_tiles", "select_tiles", "block_csr_sort"}
    assert max(kernel["shared"] for kernel in kernels.values()) <= SHARED_MEMORY[capability]
    attention = kernels["native_attention"]
    record_property("registers", attention["registers"])
    record_property("spilled_bytes", attention["stack"])
    assert attention["stack"] <= MOST_SPILLED_BYTES[capability]
    assert attention["products"]
    assert all(BLOCK_SCALED_MMA.get(capability, "bf16") in product for product in attention["products"])


@pytest.mark.parametrize("head_size", [size for capability, size in TARGETS if capability == 90])
def test_hopper_fits_exactly_the_decode_workers_that_are_launched(compilations, head_size):
    """With room for more, workers crowd onto the multiprocessors that the append frees first."""
    kernels = json.loads(compilations[90, head_size].result().stdout)
    decodes = [kernel for kernel in kernels if kernel["name"] == "decode_kernel"]
    assert len(decodes) == (1 if head_size == 256 else 2)
    for kernel in decodes:
        warps = 4 * (512 // kernel["register_cap"])
        assert 4 * (512 // (-(-kernel["registers"] // 8) * 8)) == warps
        assert warps * (kernel["shared"] + 1024) <= SHARED_MEMORY[90]


@pytest.mark.parametrize(("capability", "heads"), LATENT_TARGETS)
def test_the_latent_kernels_compile_and_their_workers_fit(compilations, capability, heads):
    process = compilations[capability, heads, "latent"].result()
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    expected = {"plan_ring", *(f"latent_{name}" for name in ("append", "plan", "queries", "combine", "gather"))}
    expected.add("latent_decode" if capability == 90 else "portable_latent")
    assert {kernel["name"].removesuffix("_kernel") for kernel in kernels} == expected
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    shared = sorted(kernel["shared"] + 1024 for kernel in kernels if kernel["name"] == "latent_decode_kernel")
    assert [(228 << 10) // size for size in shared] == (WORKERS_THAT_FIT[heads] if capability == 90 else [])


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_the_fused_a_gemm_compiles_within_shared_memory(capability):
    from fp4_backend.mla.fused_a.kernel import compile_gemm

    device = DeviceInfo("GPU", divmod(capability, 10), 132, SHARED_MEMORY[capability])
    for outputs, wide, constant in product((2112, 6144, 2624), (False, True), (False, True)):
        settings = fused_a_settings(device, outputs, 7168, wide, constant)
        ring = 2 * (settings.outputs + settings.tokens) * settings.depth * settings.stages
        assert ring + 16 * settings.outputs * settings.tokens + 1024 < device.shared_memory_bytes
        assert (outputs % settings.outputs, 7168 % settings.depth) == (0, 0)
        assert settings.stages >= 2
    assert callable(compile_gemm(torch.bfloat16, outputs, 7168, settings, device.capability))
