"""The GPUs that a plan can be made for."""

import os
import re
import subprocess
from typing import NamedTuple

from fp4_backend.options import cpu_mode_requested


class Gpu(NamedTuple):
    name: str
    mebibytes: int  # as nvidia-smi shows them
    capability: tuple[int, int]
    multiprocessors: int = 132  # they only size a small part of the workspace

    @property
    def memory(self) -> int:
        return self.mebibytes << 20


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A10", 23_028, (8, 6), 72),
        Gpu("A100-40GB", 40_960, (8, 0), 108),
        Gpu("A100", 81_920, (8, 0), 108),
        Gpu("L4", 23_034, (8, 9), 58),
        Gpu("L40S", 46_068, (8, 9), 142),
        Gpu("RTX-4090", 24_564, (8, 9), 128),
        Gpu("H20", 97_871, (9, 0), 78),
        Gpu("H100", 81_559, (9, 0)),
        Gpu("H100-NVL", 95_830, (9, 0)),
        Gpu("H200", 143_771, (9, 0)),
        Gpu("B200", 183_359, (10, 0), 148),
        Gpu("B300", 275_040, (10, 3), 148),
        Gpu("RTX-5090", 32_607, (12, 0), 170),
        Gpu("RTX-PRO-6000", 97_887, (12, 0), 188),
    )
}
DEFAULT = GPUS["H100"]
# For a cache of a given size. Knowing no memory, vLLM takes the batch limits of its smallest GPUs.
UNNAMED = Gpu("Hopper", 0, DEFAULT.capability)
CPU_MODE = UNNAMED._replace(name="CPU")
_ALIASES = {"A100-80GB": GPUS["A100"], "H100-80GB": DEFAULT, "H100-SXM": DEFAULT}


def named(text: str) -> Gpu:
    def letters(name: str) -> str:
        return re.sub(r"NVIDIA|GEFORCE|[\W_]", "", name.upper())

    for name, gpu in (GPUS | _ALIASES).items():
        if letters(name) == letters(text):
            return gpu
    raise ValueError(f"{text!r} is not known; name one of {', '.join(GPUS)}, or pass --kv-cache-memory-bytes")


def on_this_machine() -> Gpu | None:
    """The first that vLLM would take. Asking torch would start CUDA, and the GPU could then not be hidden."""
    if cpu_mode_requested():
        return CPU_MODE
    if not (first := os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]):
        return None
    fields = "name,memory.total,compute_cap"
    query = ["nvidia-smi", f"--id={first}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        name, mebibytes, capability = subprocess.check_output(query, text=True, timeout=20).split(",")
        major, minor = capability.split(".")
        return Gpu(name, int(mebibytes), (int(major), int(minor)))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
