"""What a device can do, and so which kernels run on it."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from fp4_backend.config import Kernels, check_choice
from fp4_backend.formats import HEAD_SIZES

MIN_CAPABILITY = (8, 0)
HOPPER = (9, 0)  # the only GPUs with wgmma
GLUON_HEAD_SIZES = HEAD_SIZES

Implementation = Literal["gluon", "triton", "reference"]


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    capability: tuple[int, int] | None  # None for a CPU
    multiprocessors: int
    shared_memory_bytes: int  # the most that one block may take

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability is not None and self.capability >= (9, 0)

    @property
    def multiplies_fp4(self) -> bool:
        return self.capability is not None and self.capability >= (10, 0)


CPU = DeviceInfo("CPU", capability=None, multiprocessors=1, shared_memory_bytes=0)


@dataclass(frozen=True)
class KernelChoice:
    decode: Implementation  # requests with up to 8 queries
    general: Implementation  # the append and the plans, and prefill where it is not tuned
    tuned_prefill: bool = False

    @property
    def prefill(self) -> Implementation:
        return "gluon" if self.tuned_prefill else self.general


@cache
def describe(device: torch.device) -> DeviceInfo:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"device {device} is not supported; use an NVIDIA GPU or the CPU")
    gpu = torch.cuda.get_device_properties(device)
    shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # missing from torch's stubs
    return DeviceInfo(gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count, shared_memory)


def choose_general(device: DeviceInfo, kernels: Kernels = "auto") -> Implementation:
    check_choice("kernels", kernels)
    if device.capability is None:
        return "reference" if kernels == "auto" else "triton"
    if device.capability < MIN_CAPABILITY:
        major, minor = device.capability
        raise ValueError(f"{device.name} (sm_{major}{minor}) is too old; use a GPU of sm_80 (Ampere) or later")
    return "triton"


def choose_kernels(device: DeviceInfo, head_size: int, kernels: Kernels = "auto") -> KernelChoice:
    general = choose_general(device, kernels)
    tuned = device.is_gpu and kernels == "auto" and head_size in GLUON_HEAD_SIZES
    return KernelChoice("gluon" if tuned else general, general, tuned_prefill=tuned and device.capability == HOPPER)


def choose_latent_decode(device: DeviceInfo, kernels: Kernels = "auto") -> Implementation:
    general = choose_general(device, kernels)
    return "gluon" if kernels == "auto" and device.capability == HOPPER else general
