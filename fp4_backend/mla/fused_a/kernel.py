"""A GEMM for up to 16 tokens, whose time is that of reading the weight once.

The operands are swapped: weight rows fill the wide side of m16n8k16, and the tokens its 8 or 16
columns. In each block, four warps copy weights and four copy tokens into a ring of stages, and four
multiply a quarter of each stage.

It is a dependent launch. A constant weight is fetched while the kernel before ends; the tokens always wait.
"""

from collections.abc import Callable
from functools import cache

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu import cpasync, warp
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.memory import SmemAllocator

from fp4_backend.mla.fused_a.settings import FusedASettings

_COMPUTE_WARPS, _LOADER_WARPS = 4, 4  # the loaders of each operand
_COMPUTE_THREADS, _LOADER_THREADS = 32 * _COMPUTE_WARPS, 32 * _LOADER_WARPS
_COPIED = 8  # elements in 16 bytes
_LINE = 64  # elements in 128 bytes
# A loader keeps to one row of the swizzle's pattern, and its loop is unrolled, so a copy needs no address arithmetic.
_SWIZZLED_ROWS, _UNROLLED_TILES = 8, 64
_ROW_THREADS = _LOADER_THREADS // _SWIZZLED_ROWS
_REDUCTION_BARRIER = 1
_ELEMENTS = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}


@cache
def compile_gemm(
    dtype: torch.dtype, outputs: int, depth: int, settings: FusedASettings, capability: tuple[int, int]
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]:
    """It takes [token, depth] rows, the [output, depth] weight and `out`, and launches on torch's current stream."""
    tokens, element = cute.sym_int(), _ELEMENTS[dtype]
    return cute.compile(
        FusedAGemm(settings),
        make_fake_tensor(element, (tokens, depth), (cute.sym_int64(divisibility=_COPIED), 1), assumed_align=16),
        make_fake_tensor(element, (outputs, depth), (depth, 1), assumed_align=16),
        make_fake_tensor(element, (tokens, outputs), (cute.sym_int64(), 1), assumed_align=2),
        make_fake_stream(use_tvm_ffi_env_stream=True),
        options="--enable-tvm-ffi --gpu-arch sm_{}{}a".format(*capability),
    )


@cute.jit
def _spin(barrier: cute.Pointer, phase: cutlass.Int32) -> None:
    """`mbarrier_wait` may put the warp to sleep, and wakes it late."""
    while not cute.arch.mbarrier_test_wait(barrier, phase):
        pass


class FusedAGemm:
    def __init__(self, settings: FusedASettings) -> None:
        self.settings = settings

    @cute.jit
    def __call__(self, rows: cute.Tensor, weight: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
        self.fused_a_kernel(rows, weight, out).launch(
            grid=[weight.shape[0] // self.settings.outputs, 1, 1],
            block=[_COMPUTE_THREADS + 2 * _LOADER_THREADS, 1, 1],
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def fused_a_kernel(self, rows: cute.Tensor, weight: cute.Tensor, out: cute.Tensor) -> None:
        settings = self.settings
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        weight = cute.local_tile(weight, (settings.outputs, weight.shape[1]), (block, 0))
        role = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        shared = SmemAllocator()
        weight_ring = self.allocate_ring(shared, weight.element_type, settings.outputs)
        token_ring = self.allocate_ring(shared, weight.element_type, settings.tokens)
        sums_layout = cute.make_layout((settings.outputs, settings.tokens, _COMPUTE_WARPS))
        sums = shared.allocate_tensor(cutlass.Float32, sums_layout)
        full = shared.allocate_array(cutlass.Int64, 2 * settings.stages)
        empty = full + settings.stages
        if thread < settings.stages:
            cute.arch.mbarrier_init(full + thread, 2 * _LOADER_THREADS)
            cute.arch.mbarrier_init(empty + thread, _COMPUTE_WARPS)
        cute.arch.sync_threads()

        loader = thread % _LOADER_THREADS
        if role < _COMPUTE_WARPS:
            self.multiply(weight_ring, token_ring, full, empty, sums, role, weight.shape[1] // settings.depth)
            cute.arch.barrier(barrier_id=_REDUCTION_BARRIER, number_of_threads=_COMPUTE_THREADS)
            self.store(sums, out, block * settings.outputs, thread)
        elif role < _COMPUTE_WARPS + _LOADER_WARPS:
            if cutlass.const_expr(not settings.constant_weight):
                cute.arch.griddepcontrol_wait()
            self.load(weight, weight_ring, full, empty, loader)
        else:
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()
            self.load(rows, token_ring, full, empty, loader)

    def allocate_ring(self, shared: SmemAllocator, element: type, rows: int) -> cute.Tensor:
        """[row, depth, stage]. The swizzle spreads eight rows' 16 bytes over all banks."""
        shape = rows, self.settings.depth, self.settings.stages
        layout = cute.tile_to_shape(cute.make_layout((_SWIZZLED_ROWS, _LINE), stride=(_LINE, 1)), shape, (1, 0, 2))
        return shared.allocate_tensor(element, layout, 1024, cute.make_swizzle(3, 4, 3))

    @cute.jit
    def load(
        self, source: cute.Tensor, ring: cute.Tensor, full: cute.Pointer, empty: cute.Pointer, loader: cutlass.Int32
    ) -> None:
        """Rows past the last token are left as they are: what comes of them is never stored."""
        depth, stages, rows = self.settings.depth, self.settings.stages, cute.size(ring, [0])
        atom = cute.make_copy_atom(
            cpasync.CopyG2SOp(cute.nvgpu.LoadCacheMode.GLOBAL), ring.element_type, num_bits_per_copy=128
        )
        copy = cute.make_tiled_copy_tv(
            atom,
            cute.make_layout((_SWIZZLED_ROWS, _ROW_THREADS), stride=(_ROW_THREADS, 1)),
            cute.make_layout((1, _COPIED)),
        )
        tiles = cute.make_layout((rows, depth, source.shape[1] // depth), stride=(source.stride[0], 1, depth))
        sources = copy.get_slice(loader).partition_S(cute.make_tensor(source.iterator, tiles))
        targets = copy.get_slice(loader).partition_D(ring)
        rows_left = rows if cute.is_static(source.shape) else source.shape[0] - loader // _ROW_THREADS
        for tile in cutlass.range(tiles.shape[2], unroll_full=tiles.shape[2] <= _UNROLLED_TILES):
            stage = tile % stages
            if tile >= stages:
                _spin(empty + stage, (tile // stages - 1) % 2)
            for row_group in cutlass.range_constexpr(rows // _SWIZZLED_ROWS):
                if row_group * _SWIZZLED_ROWS < rows_left:
                    cute.copy(copy, sources[None, row_group, None, tile], targets[None, row_group, None, stage])
            cute.arch.cp_async_mbarrier_arrive_noinc(full + stage)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    @cute.jit
    def multiply(
        self,
        weight_ring: cute.Tensor,
        token_ring: cute.Tensor,
        full: cute.Pointer,
        empty: cute.Pointer,
        sums: cute.Tensor,
        quarter: cutlass.Int32,
        tiles: cutlass.Constexpr,
    ) -> None:
        settings, element, lane = self.settings, weight_ring.element_type, cute.arch.lane_idx()
        mma = cute.make_tiled_mma(warp.MmaF16BF16Op(element, cutlass.Float32, (16, 8, 16)))
        share = settings.depth // _COMPUTE_WARPS
        weights = cute.local_tile(weight_ring, (settings.outputs, share), (0, quarter, None))
        tokens = cute.local_tile(token_ring, (settings.tokens, share), (0, quarter, None))
        copy_weights = cute.make_tiled_copy_A(cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, 4), element), mma)
        copy_tokens = cute.make_tiled_copy_B(cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, 2), element), mma)
        left = cute.make_rmem_tensor(mma.partition_shape_A((settings.outputs, share)), element)
        right = cute.make_rmem_tensor(mma.partition_shape_B((settings.tokens, share)), element)
        products = cute.make_rmem_tensor(mma.partition_shape_C((settings.outputs, settings.tokens)), cutlass.Float32)
        products.fill(0.0)
        my_weights = copy_weights.get_slice(lane).partition_S(weights)
        my_tokens = copy_tokens.get_slice(lane).partition_S(tokens)
        left_copies, right_copies = copy_weights.get_slice(lane).retile(left), copy_tokens.get_slice(lane).retile(right)

        for tile in range(tiles):
            stage = tile % settings.stages
            _spin(full + stage, tile // settings.stages % 2)
            cute.copy(copy_weights, my_weights[None, None, None, stage], left_copies)
            cute.copy(copy_tokens, my_tokens[None, None, None, stage], right_copies)
            cute.arch.sync_warp()
            if lane == 0:
                cute.arch.mbarrier_arrive(empty + stage)
            for step in cutlass.range_constexpr(share // 16):
                cute.gemm(mma, products, left[None, None, step], right[None, None, step], products)
        cute.autovec_copy(products, mma.get_slice(lane).partition_C(sums[None, None, quarter]))

    @cute.jit
    def store(self, sums: cute.Tensor, out: cute.Tensor, first_output: cutlass.Int32, thread: cutlass.Int32) -> None:
        outputs = self.settings.outputs
        for first in cutlass.range_constexpr(0, outputs * self.settings.tokens, _COMPUTE_THREADS):
            token, output = (first + thread) // outputs, (first + thread) % outputs
            if token < out.shape[0]:
                total = sums[output, token, None].load().reduce(cute.ReductionOp.ADD, 0.0, 0)
                out[token, first_output + output] = cutlass.Float32(total).to(out.element_type)
