"""`bench fused-a`: the fused Q and KV down-projection beside cuBLAS and vLLM's kernels, on weights outside L2."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from fp4_backend import fused_a_gemm
from fp4_backend.bench.harness.benchmark import Benchmark
from fp4_backend.bench.harness.race import Entry, Race
from fp4_backend.bench.harness.tables import Column, Record, of, peer_column
from fp4_backend.bench.harness.timing import Method, copies_to_overflow_l2
from fp4_backend.bench.labels import CUBLAS, GEMM_HEADINGS, GEMM_PEERS, OURS, VLLM_EARLY, VLLM_FP8, VLLM_GEMM, WAITING
from fp4_backend.bench.shapes import GemmShape
from fp4_backend.integrations.vllm import names
from fp4_backend.mla.fused_a.ops import why_matmul

_CALLS = 64  # in a graph, whose own start would otherwise count
_FP8_BLOCK, _FP8_MAX = 128, 448

Multiply = Callable[[torch.Tensor, Any], torch.Tensor]  # the rows, by one copy of the weight


class Projection:
    """With `after_norm`, each call starts with an RMS norm, which as in a model does not overlap the one before."""

    def __init__(self, weight: torch.Tensor, tokens: int, after_norm: bool) -> None:
        self.weight, self.after_norm = weight, after_norm
        self.rows = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)
        self.out = weight.new_empty(tokens, len(weight))  # the latest contender's

    def inputs(self) -> torch.Tensor:
        return torch.nn.functional.rms_norm(self.rows, self.rows.shape[1:]) if self.after_norm else self.rows

    def entry(self, settings: Mapping[str, Multiply], weights: Sequence[Any], bytes_read: int) -> Entry:
        def call(multiply: Multiply, weight: Any) -> torch.Tensor:
            self.out = multiply(self.inputs(), weight)
            return self.out

        return Entry({name: partial(call, multiply) for name, multiply in settings.items()}, weights, bytes_read)


@dataclass(frozen=True)
class FusedA(Benchmark[GemmShape]):
    peers: Sequence[str]
    after_norm: bool = False

    kind, headings = "bench fused-a", GEMM_HEADINGS
    legend = "Peers: microseconds, and our speed-up. waiting: ours without constant_b. Errors are relative, from FP64."
    columns = (
        Column("shape", lambda result: f"{result['outputs']}x{result['depth']}", width=10),
        Column("tokens", "tokens"),
        Column("ours, us", of(OURS), "{:.2f}"),
        Column("TB/s", of(OURS, "terabytes_per_second"), "{:.2f}"),
        Column("waiting", of(WAITING), "{:.2f}"),
        Column("error", of(OURS, "relative_error"), "{:.5f}", 7),
        Column("cuBLAS's", of(CUBLAS, "relative_error"), "{:.5f}"),
        *(peer_column(GEMM_HEADINGS[name], name, of(OURS), 11, decimals=2) for name in GEMM_PEERS),
    )

    def bytes_needed(self, shape: GemmShape) -> int:
        return 16 * shape.outputs * shape.depth

    def prepare(self, shapes: Sequence[GemmShape]) -> tuple[str, Record]:
        for shape in shapes:
            if reason := why_matmul(self._draw_weight(shape).T):
                raise ValueError(f"{shape} would not run on our kernel: {reason}")
        return "each product with the norm before it" if self.after_norm else "products back to back", asdict(self)

    def measure(self, shape: GemmShape) -> Record:
        weight = self._draw_weight(shape)
        work = Projection(weight, shape.tokens, self.after_norm)
        race = Race(work, Method(_CALLS), work.inputs().double() @ weight.double().T)
        copies = [weight.clone().T for _ in range(copies_to_overflow_l2(weight.nbytes))]
        entry = partial(work.entry, weights=copies, bytes_read=weight.nbytes)
        enter: dict[str, Callable[[], Entry]] = {
            CUBLAS: partial(entry, {"default": torch.mm}),
            VLLM_GEMM: partial(entry, {"default": partial(_by_vllm, False)}),
            VLLM_EARLY: partial(entry, {"dependent launch": partial(_by_vllm, True)}),
            VLLM_FP8: partial(_enter_fp8, work),
        }
        race.add(OURS, entry({"constant_b": partial(fused_a_gemm, constant_b=True)}))
        race.add(WAITING, entry({"default": fused_a_gemm}))
        for peer in self.peers:
            race.add_peer(peer, enter[peer])
        return asdict(shape) | {"contenders": race.run(), "skipped": race.skipped()}

    def _draw_weight(self, shape: GemmShape) -> torch.Tensor:
        torch.manual_seed(0)
        return (torch.randn(shape.outputs, shape.depth, device=self.device) * shape.depth**-0.5).bfloat16()


def _by_vllm(dependent_launch: bool, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = rows.new_empty(len(rows), weight.shape[1])
    names.dsv3_fused_a_gemm(out, rows, weight, dependent_launch)
    return out


def in_fp8_blocks(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The FP8 weight, and a scale for each block of 128 x 128, as DeepSeek ships them."""
    blocks = torch.nn.functional.max_pool2d(weight.float().abs()[None], _FP8_BLOCK, ceil_mode=True)[0] / _FP8_MAX
    scales = blocks.repeat_interleave(_FP8_BLOCK, 0).repeat_interleave(_FP8_BLOCK, 1)[: len(weight)]
    return (weight / scales).to(torch.float8_e4m3fn), blocks


def _enter_fp8(work: Projection) -> Entry:
    """The kernel that vLLM chooses here for a checkpoint in FP8 blocks, with its quantising of the rows."""
    weight, layers = work.weight, []
    quantized, scales = in_fp8_blocks(weight)
    with names.set_current_vllm_config(names.VllmConfig(compilation_config={"custom_ops": ["all"]})):
        keys = names.kFp8Dynamic128Sym, names.kFp8Static128BlockSym
        kernel = names.init_fp8_linear_kernel(*keys, weight.dtype, weight.dtype, weight.shape)
        for _ in range(copies_to_overflow_l2(weight.numel())):
            layers.append(layer := torch.nn.Module())
            for name, tensor in ("weight", quantized), ("weight_scale_inv", scales):
                layer.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
            kernel.process_weights_after_loading(layer)
    settings = {type(kernel).__name__: lambda rows, layer: kernel.apply_weights(layer, rows)}
    return work.entry(settings, layers, weight.numel())
