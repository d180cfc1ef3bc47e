"""`bench fused-a`: the fused Q and KV down-projection beside cuBLAS and vLLM's kernels, on weights outside L2."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fp4_backend.bench.contender import Entry
from fp4_backend.bench.decode import measure
from fp4_backend.bench.decode_report import Measurement, peer_cell
from fp4_backend.bench.labels import CUBLAS, GEMM_HEADINGS, GEMM_PEERS, OURS, VLLM_EARLY, VLLM_FP8, VLLM_GEMM, WAITING
from fp4_backend.bench.layer_report import line
from fp4_backend.bench.race import Race
from fp4_backend.bench.timing import Recording, copies_to_overflow_l2, time_in_turns
from fp4_backend.integrations.vllm import names
from fp4_backend.mla.fused_a.ops import fused_a_gemm, why_matmul

_COLUMNS = {"shape": 10, "tokens": 6, "ours, us": 8, "TB/s": 4, "waiting": 7, "error": 7, "cuBLAS's": 8}
_COLUMNS |= {GEMM_HEADINGS[name]: 11 for name in GEMM_PEERS}
LEGEND = "Peers: microseconds, and our speed-up. waiting: ours without constant_b. Errors are relative, from FP64."
HEADER = line(_COLUMNS, _COLUMNS)
_CALLS = 64  # in a graph, whose own start would otherwise count
_FP8_BLOCK, _FP8_MAX = 128, 448

Multiply = Callable[[torch.Tensor, Any], torch.Tensor]  # the rows, by one copy of the weight


@dataclass(frozen=True)
class GemmResult:
    outputs: int
    depth: int
    tokens: int
    contenders: dict[str, Measurement]
    skipped: dict[str, str]

    def render(self) -> str:
        ours, waiting, cublas = self.contenders[OURS], self.contenders[WAITING], self.contenders.get(CUBLAS)
        own = f"{ours.microseconds:.2f}", f"{ours.terabytes_per_second:.2f}", f"{waiting.microseconds:.2f}"
        theirs = [peer_cell(self.contenders.get(name), ours.microseconds, decimals=2) for name in GEMM_PEERS]
        errors = (f"{found.relative_error:.5f}" if found else "-" for found in (ours, cublas))
        return line([f"{self.outputs}x{self.depth}", str(self.tokens), *own, *errors, *theirs], _COLUMNS)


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


def draw_weight(outputs: int, depth: int, device: str = "cuda") -> torch.Tensor:
    torch.manual_seed(0)
    if 16 * outputs * depth > torch.cuda.mem_get_info()[0]:
        raise ValueError(f"{outputs}x{depth} does not fit this GPU's free memory; pass smaller --shapes")
    weight = (torch.randn(outputs, depth, device=device) * depth**-0.5).bfloat16()
    if reason := why_matmul(weight.T):
        raise ValueError(f"{outputs}x{depth} would not run on our kernel: {reason}")
    return weight


def bench_gemm(weight: torch.Tensor, tokens: int, peers: Sequence[str], after_norm: bool = False) -> GemmResult:
    work = Projection(weight, tokens, after_norm)
    race = Race(work, partial(Recording, calls=_CALLS), work.inputs().double() @ weight.double().T)
    copies = [weight.clone().T for _ in range(copies_to_overflow_l2(weight.nbytes))]
    enter: dict[str, Callable[[], Entry]] = {
        CUBLAS: partial(work.entry, {"default": torch.mm}, copies, weight.nbytes),
        VLLM_GEMM: partial(work.entry, {"default": partial(_by_vllm, False)}, copies, weight.nbytes),
        VLLM_EARLY: partial(work.entry, {"dependent launch": partial(_by_vllm, True)}, copies, weight.nbytes),
        VLLM_FP8: partial(_enter_fp8, work),
    }
    race.add(OURS, work.entry({"constant_b": partial(fused_a_gemm, constant_b=True)}, copies, weight.nbytes))
    race.add(WAITING, work.entry({"default": fused_a_gemm}, copies, weight.nbytes))
    for peer in peers:
        race.add_peer(peer, enter[peer])
    times = time_in_turns(race.recordings)
    found = {name: measure(race, name, times) for name in race.entries}
    return GemmResult(len(weight), weight.shape[1], tokens, found, race.skipped())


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
