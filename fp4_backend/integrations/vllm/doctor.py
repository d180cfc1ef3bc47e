"""What is installed, which kernels would run, and what to fix: `fp4-backend doctor`."""

import os
import platform
import shutil
from dataclasses import dataclass, field
from importlib import metadata

import torch

from fp4_backend import formats
from fp4_backend.config import BACKEND_NAME, CPU_MODE_VARIABLE, cpu_mode_requested
from fp4_backend.device import (
    CPU,
    DeviceInfo,
    Implementation,
    KernelChoice,
    choose_kernels,
    choose_latent_decode,
    describe,
)
from fp4_backend.integrations.vllm import names, plugin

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


def diagnose() -> Diagnosis:
    has_gpu, cpu_mode = torch.cuda.is_available(), cpu_mode_requested()
    versions = {"python": platform.python_version(), **{name: names.installed_version(name) for name in _PACKAGES}}
    device = describe(torch.device("cuda")) if has_gpu and not cpu_mode else CPU
    found = Diagnosis({**versions, "cuda": torch.version.cuda}, device, problems=_installation_problems(device))
    try:
        found.kernels = {size: choose_kernels(device, size) for size in formats.HEAD_SIZES}
        found.latent_decode = choose_latent_decode(device)
    except ValueError as too_old:
        found.problems.append(str(too_old))
    if has_gpu and cpu_mode:
        found.advice.append(f"{CPU_MODE_VARIABLE} is set, so the GPU goes unused. Unset it for speed.")
    if not has_gpu and not cpu_mode:
        found.advice.append(
            f"torch finds no GPU. Check the driver with nvidia-smi, or set {CPU_MODE_VARIABLE}=1 to serve slowly."
        )
    return found


def _installation_problems(device: DeviceInfo) -> list[str]:
    problems = [problem] if (problem := names.version_problem()) else []
    groups = ["vllm.general_plugins"] if device.is_gpu else ["vllm.general_plugins", "vllm.platform_plugins"]
    entries = [entry for group in groups for entry in metadata.entry_points(group=group)]
    needed = {entry.name for entry in entries if entry.module == plugin.__name__}
    if not needed:
        problems.append(f"vLLM cannot see {BACKEND_NAME}. Install the package with pip; PYTHONPATH is not enough.")
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and (missing := needed - set(allowed.split(","))):
        problems.append(f"VLLM_PLUGINS leaves the backend out. Add {','.join(sorted(missing))} to it, or unset it.")
    if device.is_gpu and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        problems.append("Triton needs a C compiler to launch kernels. Install gcc, or set CC.")
    if device.is_gpu and os.environ.get("TRITON_INTERPRET") == "1":
        problems.append("TRITON_INTERPRET=1 keeps kernels off the GPU. Unset it.")
    return problems
