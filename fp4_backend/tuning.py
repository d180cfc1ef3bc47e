"""The attention kernels' settings for a GPU, read from tuning.toml. Nothing is tuned while serving."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from fp4_backend import formats
from fp4_backend.device import DeviceInfo

FUSED_A_DEPTH = 256  # of its smallest stage
_NARROW_ROWS, _WIDE_ROWS = 8, 16
_LANE_REGISTERS = 512  # of one of a multiprocessor's four schedulers
_MAX_REGISTERS = 255
_SHARED_BYTES_BESIDE_TILES = 2560  # the anchors' scores, padding, and what CUDA reserves for a block


@dataclass(frozen=True)
class DecodeSettings:
    rows: int  # query rows that one warp holds
    registers: int
    stages: int
    workers: int  # warps on the whole GPU, all resident at once
    short_tiles: int
    min_tiles: int


@dataclass(frozen=True)
class PrefillSettings:
    tuned: bool  # for the Hopper kernel, or else the portable one
    rows: int  # of a task
    tile_tokens: int
    stages: int
    warps: int  # that share a task's rows
    workers: int  # programs on the whole GPU
    round_bytes: int
    head_group_bytes: int
    query_stages: int = 1
    packed: bool = False  # for the all-FP4 kernel, whose rooms hold the chunk's keys too, in whole tiles


@dataclass(frozen=True)
class SparseSettings:
    score_bytes: int
    partial_bytes: int
    selection_bytes: int
    round_bytes: int
    key_pass_tiles: int


@dataclass(frozen=True)
class LatentSettings:
    rows: int  # query rows of a task
    warps: int
    step_tokens: int  # that a worker attends to at once
    registers: int
    programs: int  # on the whole GPU, all resident at once


@dataclass(frozen=True)
class FusedASettings:
    outputs: int  # of one block
    tokens: int  # 8 or 16
    depth: int  # of one stage
    stages: int
    constant_weight: bool


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((resources.files(__package__) / "tuning.toml").read_text())


def registers_for(warps: int) -> int:
    """The most that a lane may have, for this many warps to fit a multiprocessor."""
    return min(_LANE_REGISTERS // -(-warps // 4) // 8 * 8, _MAX_REGISTERS)


@cache
def decode_settings(device: DeviceInfo, head_size: int, query_rows: int) -> DecodeSettings:
    """For requests with up to `query_rows` queries times heads on each KV head."""
    table = _table()
    gpu = table["gpus"][next((name for name in table["gpus"] if name in device.name.split()), table["other_gpus"])]
    rows = _WIDE_ROWS if query_rows > _NARROW_ROWS and f"{head_size}x{_WIDE_ROWS}" in gpu["kernels"] else _NARROW_ROWS
    kernel = gpu["kernels"][f"{head_size}x{rows}"]
    shared_bytes = kernel["stages"] * formats.tiles_bytes(head_size, formats.TILE_TOKENS) + _SHARED_BYTES_BESIDE_TILES
    warps = max(1, min(kernel["warps"], device.shared_memory_bytes // shared_bytes))
    return DecodeSettings(rows, registers_for(warps), kernel["stages"], warps * device.multiprocessors, **gpu["parts"])


def repair_bytes() -> int:
    return _table()["repair_mib"] << 20


@cache
def prefill_settings(device: DeviceInfo, head_size: int, tuned: bool) -> PrefillSettings:
    return _prefill_settings(device, _table()["prefill"]["hopper" if tuned else "portable"][str(head_size)], tuned)


@cache
def native_settings(device: DeviceInfo) -> PrefillSettings:
    kernel = _table()["prefill"]["native"]["blackwell" if device.multiplies_fp4 else "emulated"]
    return _prefill_settings(device, {**kernel, "packed": True}, tuned=False)


def _prefill_settings(device: DeviceInfo, entry: dict[str, Any], tuned: bool) -> PrefillSettings:
    table, kernel = _table()["prefill"], dict(entry)
    workers = kernel.pop("programs") * device.multiprocessors
    sizes = {"round_bytes": table["round_mib"] << 20, "head_group_bytes": table["head_group_mib"] << 20}
    return PrefillSettings(tuned, workers=workers, **kernel, **sizes)


@cache
def latent_settings(device: DeviceInfo, query_rows: int, tuned: bool) -> LatentSettings:
    """The narrowest kernel that holds a request's queries times heads, or else the widest."""
    kernels = _table()["latent"]["hopper" if tuned else "portable"]
    kernel = next((kernel for kernel in kernels if kernel["rows"] >= query_rows), kernels[-1])
    rows, warps, programs = kernel["rows"], kernel["warps"], kernel["programs"]
    return LatentSettings(
        rows, warps, kernel["step_tokens"], registers_for(warps * programs), programs * device.multiprocessors
    )


@cache
def fused_a_settings(device: DeviceInfo, outputs: int, depth: int, wide: bool, constant_weight: bool) -> FusedASettings:
    """`wide` is for more than 8 tokens."""
    table, tokens = _table()["fused_a"], 16 if wide else 8
    ring = table["constant" if constant_weight else "waiting"][str(tokens)]
    widths = [width for width in table["outputs"] if outputs % width == 0]
    width = next((width for width in widths if width * device.multiprocessors >= outputs), widths[-1])
    sums_bytes = 4 * 4 * width * tokens  # FP32, of four warps
    room = min(ring["kib"] << 10, device.shared_memory_bytes - sums_bytes - 2048) // (2 * (width + tokens))
    stage_depth = ring["depth"]
    while stage_depth > FUSED_A_DEPTH and (depth % stage_depth or room < 3 * stage_depth):
        stage_depth //= 2
    return FusedASettings(width, tokens, stage_depth, min(room, depth) // stage_depth, constant_weight)


@cache
def sparse_settings() -> SparseSettings:
    table = dict(_table()["sparse"])
    key_pass_tiles = table.pop("key_pass_tiles")
    sizes = {name.replace("_mib", "_bytes"): mib << 20 for name, mib in table.items()}
    return SparseSettings(**sizes, key_pass_tiles=key_pass_tiles)
