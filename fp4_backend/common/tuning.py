"""The attention kernels' settings for a GPU, read from tuning.toml. Nothing is tuned while serving."""

import tomllib
from functools import cache
from importlib import resources
from typing import Any

_LANE_REGISTERS = 512  # of one of a multiprocessor's four schedulers
_MAX_REGISTERS = 255


@cache
def tuning_table() -> dict[str, Any]:
    return tomllib.loads((resources.files(__package__) / "tuning.toml").read_text())


def registers_for(warps: int) -> int:
    """The most that a lane may have, for this many warps to fit a multiprocessor."""
    return min(_LANE_REGISTERS // -(-warps // 4) // 8 * 8, _MAX_REGISTERS)
