"""The fused-A GEMM's tile sizes and pipeline depth for a GPU and a weight."""

from dataclasses import dataclass
from functools import cache

from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.tuning import tuning_table

FUSED_A_DEPTH = 256  # of its smallest stage


@dataclass(frozen=True)
class FusedASettings:
    outputs: int  # of one block
    tokens: int  # 8 or 16
    depth: int  # of one stage
    stages: int
    constant_weight: bool


@cache
def fused_a_settings(gpu: DeviceInfo, outputs: int, depth: int, wide: bool, constant_weight: bool) -> FusedASettings:
    """`wide` is for more than 8 tokens."""
    table, tokens = tuning_table()["fused_a"], 16 if wide else 8
    ring = table["constant" if constant_weight else "waiting"][str(tokens)]
    widths = [width for width in table["outputs"] if outputs % width == 0]
    width = next((width for width in widths if width * gpu.multiprocessors >= outputs), widths[-1])
    sums_bytes = 4 * 4 * width * tokens  # FP32, of four warps
    max_depth = min(ring["kib"] << 10, gpu.shared_memory_bytes - sums_bytes - 2048) // (2 * (width + tokens))
    stage_depth = ring["depth"]
    while stage_depth > FUSED_A_DEPTH and (depth % stage_depth or max_depth < 3 * stage_depth):
        stage_depth //= 2
    return FusedASettings(width, tokens, stage_depth, min(max_depth, depth) // stage_depth, constant_weight)
