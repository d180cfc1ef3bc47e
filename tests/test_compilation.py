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
TARGETS, SPARSE_TARGETS = (list(product(SHARED_MEMORY, sizes)) for sizes in (HEAD_SIZES, HEAD_SIZES[:3]))
REPAIR_TARGETS = [(*target, planes) for target in SPARSE_TARGETS for planes in ("keys", "both")]
NATIVE_TARGETS = list(product((90, 100, 120), (64, 128)))
LATENT_TARGETS = list(product(SHARED_MEMORY, (16, 128)))
SPARSE_KERNELS = {"summarize", "shorten", "top_pages", "decode", "block_csr_locate", "block_csr_sort", "combine"}
SPARSE_KERNELS |= {"tuned_sign_scores", "quantize_rows", "key_scores", "unpack_selected", "lookahead"}
REPAIR_KERNELS = {"append", "wide", "decode", "top_tiles", "repair", "unpack"}
NATIVE_KERNELS = {"native_smoothing", "pack_queries", "pack_tiles", "select_tiles", "block_csr_sort"}
CASCADE_KERNELS = {"choose_prefix", "join_group", "list_groups", "gather_queries", "merge_prefixes"}
CASCADE_TARGETS = [(capability, 128, "cascade") for capability in SHARED_MEMORY] + [(90, 16, "latent", "cascade")]
SMALLER_VALUES = 90, "192/128", "plain"
EIGHT_BIT_TARGET = 90, 128, "eight_bit"
ONLY = {}
# A whole target takes 40 s. Between them, these keep every kernel, every GPU, every head size and the tightest fits.
if CORES < 4:
    TARGETS, SPARSE_TARGETS = [(80, 64), (90, 128), (90, 256), (90, 512)], [(89, 128), (90, 128)]
    REPAIR_TARGETS, NATIVE_TARGETS = [(89, 256, "both")], [(100, 128), (120, 128)]
    LATENT_TARGETS, CASCADE_TARGETS = [(89, 20), (90, 32)], [(90, 128, "cascade")]
    # What these add to the others: a kernel of their own, or a tighter fit.
    ONLY = {
        (90, 256): {"decode", "prefill", "wide"},
        (90, 512): {"wide"},
        SMALLER_VALUES: {"decode", "wide", "narrow"},
        (89, 128, "sparse"): {
            "decode",
            "portable_prefill",
            "tuned_sign_scores",
            "unpack_selected",
            "key_scores",
            "query_pass",
            "lookahead",
        },
        (90, 128, "sparse"): SPARSE_KERNELS | {"selected_pages"},
        (89, 256, "both"): REPAIR_KERNELS | {"portable_prefill", "wide_queries"},
        (120, 128, "native", "plain"): NATIVE_KERNELS | {"native_attention", "append", "decode"},
        (100, 128, "native", "plain"): {"native_attention"},
        (90, 128, "cascade"): CASCADE_KERNELS,
        (89, 20, "latent"): {"portable_latent", "latent_gather"},
    }
ONLY[EIGHT_BIT_TARGET] = {"prefill", "pack_segments"}
# In any other kernel, a copy ahead of the wait for the kernel before is one that the compiler has moved there.
READ_PAGES_AT_ONCE = {"wide_kernel", "staged_wide_kernel", "latent_decode_kernel"}
WORKERS_THAT_FIT = {16: [3, 2, 1], 32: [2, 1], 128: [1]}  # a multiprocessor, for each width of the latent decode
BLOCK_SCALED_MMA = {
    100: "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale",
    120: "m16n8k64.row.col.kind::mxf4nvf4.block_scale",
}
MOST_SPILLED_BYTES = {90: 512, 100: 0, 120: 512}  # 112, 0 and 280 are spilled at head size 128


def compile_in_a_process(target):
    """Triton decides at import whether it interprets or compiles."""
    only = [f"{name}_kernel" for name in ONLY.get(target, ())]
    return subprocess.run(
        [sys.executable, "-m", "tests.compile_kernels", *map(str, target), *only],
        env={**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def compiled():
    """Gives a target's kernels by name, each with its variants, once they are known to fit it and to wait."""
    pool = ThreadPoolExecutor(min(CORES, 8))
    targets = [*TARGETS, SMALLER_VALUES, *((*target, "sparse") for target in SPARSE_TARGETS)]
    targets += [*REPAIR_TARGETS, *((*target, "native", "plain") for target in NATIVE_TARGETS)]
    targets += [(*target, "latent") for target in LATENT_TARGETS] + CASCADE_TARGETS + [EIGHT_BIT_TARGET]
    jobs = {target: pool.submit(compile_in_a_process, target) for target in targets}

    def kernels_of(*target):
        process, kernels = jobs[target].result(), {}
        assert process.returncode == 0, process.stderr
        for kernel in json.loads(process.stdout):
            assert kernel["shared"] <= SHARED_MEMORY[target[0]], kernel
            assert not kernel["copies_before_waiting"] or kernel["name"] in READ_PAGES_AT_ONCE, kernel
            kernels.setdefault(kernel["name"].removesuffix("_kernel"), []).append(kernel)
        return kernels

    yield kernels_of
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize(("capability", "head_size"), TARGETS)
def test_every_kernel_compiles_within_shared_memory(compiled, capability, head_size):
    expected = {"plan_ring", "append", "plan_decode", "decode", "decode_combine"}
    expected |= {"list_blocks", "wide_queries", "wide", "wide_merge"}
    expected |= {"staged_wide"} if capability == 90 and head_size <= 128 else set()
    expected |= {"queue_prefill", "assign_prefill", "unpack", "prefill_combine"}
    expected.add("prefill" if capability == 90 and head_size < 512 else "portable_prefill")
    if head_size == 512:
        expected -= {"decode", "decode_combine"}
        expected ^= {"wide", "portable_wide"} if SHARED_MEMORY[capability] < 100 << 10 else set()
    assert set(compiled(capability, head_size)) == ONLY.get((capability, head_size), expected)


@pytest.mark.parametrize(("capability", "head_size"), [target for target in TARGETS if target[1] <= 128])
def test_the_append_keeps_its_rows_in_registers(compiled, capability, head_size):
    """A word for each warp says whether it has a token for the ring. More would be a change of layout."""
    for kernel in compiled(capability, head_size)["append"]:
        assert kernel["shared"] <= 16
        assert kernel["stack"] <= (16 if capability == 89 else 0)


@pytest.mark.parametrize(("capability", "head_size"), SPARSE_TARGETS)
def test_the_sparse_kernels_compile_within_shared_memory(compiled, capability, head_size):
    target = capability, head_size, "sparse"
    expected = SPARSE_KERNELS | {"selected_pages" if capability == 90 and head_size <= 128 else "query_pass"}
    assert set(compiled(*target)) >= ONLY.get(target, expected)


@pytest.mark.parametrize(("capability", "head_size", "planes"), REPAIR_TARGETS)
def test_the_repair_kernels_compile_within_shared_memory(compiled, capability, head_size, planes):
    expected = REPAIR_KERNELS | {"prefill" if capability == 90 else "portable_prefill"}
    assert set(compiled(capability, head_size, planes)) >= expected


@pytest.mark.parametrize(("capability", "head_size"), NATIVE_TARGETS)
def test_all_fp4_attention_compiles_to_block_scaled_mmas(compiled, record_property, capability, head_size):
    target = capability, head_size, "native", "plain"
    kernels = compiled(*target)
    assert set(kernels) >= ONLY.get(target, NATIVE_KERNELS)
    for attention in kernels["native_attention"]:
        record_property("registers", attention["registers"])
        record_property("spilled_bytes", attention["stack"])
        assert attention["stack"] <= MOST_SPILLED_BYTES[capability]
        assert attention["products"]
        assert all(BLOCK_SCALED_MMA.get(capability, "bf16") in product for product in attention["products"])


def test_the_warm_up_compiles_the_prefill_for_the_8_bit_tensor_cores(compiled):
    kernels = compiled(*EIGHT_BIT_TARGET)
    assert len(kernels["pack_segments"]) == 1
    (kernel,) = (kernel for kernel in kernels["prefill"] if any("s8.s8" in name for name in kernel["products"]))
    assert any("e4m3.e4m3" in name for name in kernel["products"])
    assert kernel["stack"] <= 96  # none of it within the loop over distant tiles


@pytest.mark.parametrize("head_size", [size for capability, size in TARGETS if capability == 90 and size < 512])
def test_hopper_fits_exactly_the_decode_workers_that_are_launched(compiled, head_size):
    """With room for more, workers crowd onto the multiprocessors that the append frees first."""
    decodes = compiled(90, head_size)["decode"]
    assert len(decodes) == (1 if head_size == 256 else 2)
    for kernel in decodes:
        warps = 4 * (512 // kernel["register_cap"])
        assert 4 * (512 // (-(-kernel["registers"] // 8) * 8)) == warps
        assert warps * (kernel["shared"] + 1024) <= SHARED_MEMORY[90]


@pytest.mark.parametrize("head_size", [size for capability, size in TARGETS if capability == 90])
def test_hopper_fits_the_wide_workers_that_are_launched(compiled, head_size):
    for kernel in compiled(90, head_size)["wide"]:
        assert 512 // kernel["register_cap"] * (kernel["shared"] + 1024) <= 228 << 10


def test_the_workers_for_smaller_values_fit_hopper(compiled):
    kernels = compiled(*SMALLER_VALUES)
    assert {"decode", "wide", "narrow"} <= set(kernels)
    assert [kernel["stack"] for kernel in kernels["decode"]] == [0, 0]
    for name, workers in ("decode", 4), ("wide", 1):  # for each warp that a scheduler has registers for
        for kernel in kernels[name]:
            assert workers * (512 // kernel["register_cap"]) * (kernel["shared"] + 1024) <= 228 << 10


@pytest.mark.parametrize(("capability", "heads"), LATENT_TARGETS)
def test_the_latent_kernels_compile_and_their_workers_fit(compiled, capability, heads):
    target = capability, heads, "latent"
    kernels = compiled(*target)
    expected = {"plan_ring", *(f"latent_{name}" for name in ("append", "plan", "queries", "combine", "gather"))}
    expected.add("latent_decode" if capability == 90 else "portable_latent")
    assert set(kernels) == ONLY.get(target, expected)
    shared = sorted(kernel["shared"] + 1024 for kernel in kernels.get("latent_decode", []))
    assert [(228 << 10) // size for size in shared] == (WORKERS_THAT_FIT[heads] if capability == 90 else [])


@pytest.mark.parametrize("target", CASCADE_TARGETS, ids=str)
def test_the_cascade_kernels_compile_without_spills(compiled, target):
    kernels = compiled(*target)
    assert {kernel["stack"] for name in CASCADE_KERNELS for kernel in kernels[name]} == {0}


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
