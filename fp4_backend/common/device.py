"""What a device can do, and so which kernels run on it."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import torch

from fp4_backend.options import Kernels, check_choice

MIN_CAPABILITY = (8, 0)
HOPPER = (9, 0)  # the only GPUs with wgmma

Implementation = Literal["gluon", "triton", "reference"]

_INLINE_COPY_BYTES = 64 << 10  # CUDA copies this much from pageable memory without waiting for the GPU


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


def choose_general(gpu: DeviceInfo, kernels: Kernels = "auto") -> Implementation:
    check_choice("kernels", kernels)
    if gpu.capability is None:
        return "reference" if kernels == "auto" else "triton"
    if gpu.capability < MIN_CAPABILITY:
        major, minor = gpu.capability
        raise ValueError(f"{gpu.name} (sm_{major}{minor}) is too old; use a GPU of sm_80 (Ampere) or later")
    return "triton"


def choose_kernels(gpu: DeviceInfo, kernels: Kernels = "auto") -> KernelChoice:
    general = choose_general(gpu, kernels)
    tuned = gpu.is_gpu and kernels == "auto"
    return KernelChoice("gluon" if tuned else general, general, tuned_prefill=tuned and gpu.capability == HOPPER)


def choose_latent_decode(gpu: DeviceInfo, kernels: Kernels = "auto") -> Implementation:
    general = choose_general(gpu, kernels)
    return "gluon" if kernels == "auto" and gpu.capability == HOPPER else general


def device_for(device: torch.device, kernels: Kernels) -> DeviceInfo:
    info = describe(device)
    if kernels == "triton" and not info.is_gpu:
        import triton

        if not triton.knobs.runtime.interpret:
            raise ValueError('kernels="triton" on the CPU needs TRITON_INTERPRET=1, set before Triton is imported')
    return info


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    host = torch.from_numpy(array)
    if array.nbytes > _INLINE_COPY_BYTES and device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
