"""What is installed, which kernels would run, and what to fix: `fp4-backend doctor`."""

import platform
from dataclasses import dataclass, field

import torch

from fp4_backend.cache import formats
from fp4_backend.common.device import (
    CPU,
    DeviceInfo,
    Implementation,
    KernelChoice,
    choose_kernels,
    choose_latent_decode,
    describe,
)
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import needs
from fp4_backend.integrations.vllm.tools.local import uses_gpu
from fp4_backend.integrations.vllm.tools.messages import cause_of
from fp4_backend.options import CPU_MODE_VARIABLE, cpu_mode_requested

_PACKAGES = ("fp4-backend", "vllm", "torch", "triton")


@dataclass
class Diagnosis:
    versions: dict[str, str | None]
    device: DeviceInfo
    kernels: dict[int, KernelChoice] = field(default_factory=dict)  # by head size
    problems: list[str] = field(default_factory=list)  # these stop the backend
    advice: list[str] = field(default_factory=list)
    latent_decode: Implementation | None = None

    def render(self) -> str:
        lines = [f"{name:12} {version or 'not installed'}" for name, version in self.versions.items()]
        device = self.device.name
        if self.device.capability:
            device += " (sm_{}{}, {} multiprocessors)".format(*self.device.capability, self.device.multiprocessors)
        lines.append(f"{'device':12} {device}")
        for head_size, choice in self.kernels.items():
            kernels = f"{choice.decode} decode, {choice.prefill} prefill"
            append = " and append" if choice.prefill == choice.general else f", {choice.general} append"
            lines.append(f"{f'head {head_size}':12} {kernels}{append}")
        if self.latent_decode:
            lines.append(f"{'MLA':12} {self.latent_decode} decode")
        lines += [f"Note: {note}" for note in self.advice]
        lines += [f"Fix: {problem}" for problem in self.problems] or ["Nothing to fix."]
        return "\n".join(lines)


def describe_installation() -> tuple[dict[str, str | None], DeviceInfo]:
    """The versions, and the device that an engine would take."""
    device = describe(torch.device("cuda")) if uses_gpu() else CPU
    return _versions(), device


def diagnose() -> Diagnosis:
    found = Diagnosis(_versions(), CPU)
    try:
        _, found.device = describe_installation()
        found.kernels = {size: choose_kernels(found.device) for size in formats.HEAD_SIZES}
        found.latent_decode = choose_latent_decode(found.device)
        if not found.device.is_gpu and not cpu_mode_requested():
            raise ValueError(
                f"torch finds no GPU. Check the driver with nvidia-smi, or set {CPU_MODE_VARIABLE}=1 to serve slowly."
            )
        if cpu_mode_requested() and torch.cuda.is_available():
            found.advice.append(f"{CPU_MODE_VARIABLE} is set, so the GPU goes unused. Unset it for speed.")
    except (ValueError, RuntimeError) as unusable:
        found.problems.append(cause_of(unusable))
    found.problems += needs.unmet(found.device)
    if not found.problems and (problem := needs.start_up_problem(found.device)):
        found.problems.append(problem)
    return found


def _versions() -> dict[str, str | None]:
    packages = {name: names.installed_version(name) for name in _PACKAGES}
    return {"python": platform.python_version(), **packages, "cuda": torch.version.cuda}
