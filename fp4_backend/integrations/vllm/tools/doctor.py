"""What is installed, which kernels would run, and what to fix: `fp4-backend doctor`."""

import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module, metadata
from pathlib import Path

import torch
from packaging.version import Version

from fp4_backend.cache import formats
from fp4_backend.common.device import (
    CPU,
    DeviceInfo,
    Implementation,
    KernelChoice,
    choose_latent_decode,
    describe,
)
from fp4_backend.dense.prefill.plan import kernels_for_heads
from fp4_backend.integrations.shared.releases import Plugin
from fp4_backend.integrations.vllm import names, plugin
from fp4_backend.integrations.vllm.tools import logs
from fp4_backend.integrations.vllm.tools.local import uses_gpu
from fp4_backend.integrations.vllm.tools.messages import cause_of
from fp4_backend.options import BACKEND_NAME, CPU_MODE_VARIABLE, cpu_mode_requested

MIN_TRITON = (3, 8)
_MODULES = {"triton": "Triton", names.LLM_MODULE: "vLLM", f"{plugin.__package__}.impl": BACKEND_NAME}
_PACKAGES = ("fp4-backend", "vllm", "sglang", "transformers", "torch", "triton")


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


def diagnose(other: Plugin | None = None) -> Diagnosis:
    """For vLLM, or for the `other` engine."""
    groups = "vllm.general_plugins", "vllm.platform_plugins"
    ours = other or Plugin("vLLM", names.version_problem, plugin.__name__, groups, "VLLM_PLUGINS", _MODULES)
    found = Diagnosis(_versions(), CPU)
    try:
        _, found.device = describe_installation()
        found.kernels = {size: kernels_for_heads(found.device, size) for size in formats.HEAD_SIZES}
        found.latent_decode = choose_latent_decode(found.device)
        if not found.device.is_gpu and not cpu_mode_requested():
            raise ValueError(
                f"torch finds no GPU. Check the driver with nvidia-smi, or set {CPU_MODE_VARIABLE}=1 to serve slowly."
            )
        if cpu_mode_requested() and torch.cuda.is_available():
            found.advice.append(f"{CPU_MODE_VARIABLE} is set, so the GPU goes unused. Unset it for speed.")
    except (ValueError, RuntimeError) as unusable:
        found.problems.append(cause_of(unusable))
    found.problems += [
        *_packages(ours),
        *_plugins(ours, found.device),
        *(_build_tools() if found.device.is_gpu else ()),
    ]
    if found.versions["transformers"] and not found.versions["vllm"] and other is None:
        found.advice.append("FP4Cache in Transformers needs no vLLM. What follows about vLLM is only for serving.")
    if not found.problems and (problem := _start_up_problem(ours, found.device)):
        found.problems.append(problem)
    return found


def _versions() -> dict[str, str | None]:
    packages = {name: names.installed_version(name) for name in _PACKAGES}
    return {"python": platform.python_version(), **packages, "cuda": torch.version.cuda}


def _start_up_problem(ours: Plugin, device: DeviceInfo) -> str | None:
    """Takes an engine's first steps, since a package can be there and still not load."""
    logs.quieten()
    if not device.is_gpu:
        plugin.prepare_cpu_mode()
    for module, name in ours.first_imports.items():
        try:
            import_module(module)
        except Exception as error:  # a broken package raises all kinds
            remedy = f"Install this package with its {ours.engine.lower()} extra in a fresh environment."
            return f"{name} cannot be imported: {cause_of(error)}. {remedy}"
    try:
        if device.is_gpu:
            _start_triton()
    except Exception as error:
        return (
            f"Triton cannot launch kernels: {cause_of(error)}. Check the C compiler, and that ldconfig finds libcuda."
        )
    return None


def _packages(ours: Plugin) -> Iterator[str]:
    if problem := ours.version_problem():
        yield problem
    if not (triton := names.installed_version("triton")) or Version(triton).release < MIN_TRITON:
        wanted, found = ".".join(map(str, MIN_TRITON)), triton or "none"
        yield f"{BACKEND_NAME} needs Triton {wanted} or later, and finds {found}. Run: pip install 'triton>={wanted}'"


def _plugins(ours: Plugin, device: DeviceInfo) -> Iterator[str]:
    groups = ours.groups[:1] if device.is_gpu else ours.groups
    entries = [entry for group in groups for entry in metadata.entry_points(group=group)]
    needed = {entry.name for entry in entries if entry.module == ours.module}
    if not needed:
        yield f"{ours.engine} cannot see {BACKEND_NAME}. Install the package with pip; PYTHONPATH is not enough."
    allowed = os.environ.get(ours.allow_list)
    if allowed is not None and (missing := needed - set(allowed.split(","))):
        yield f"{ours.allow_list} leaves the backend out. Add {','.join(sorted(missing))} to it, or unset it."


def _build_tools() -> Iterator[str]:
    """Triton builds its launcher as a Python extension."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        yield "Triton needs a C compiler to launch kernels. Install gcc, or set CC to one that exists."
    if not Path(headers := sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        yield f"Triton needs Python.h in {headers}. Install Python's headers, such as the package python3-dev."
    if os.environ.get("TRITON_INTERPRET") == "1":
        yield "TRITON_INTERPRET=1 keeps kernels off the GPU. Unset it."


def _start_triton() -> None:
    import triton

    # An empty cache, as vLLM gives it for each model, so that it really builds its launcher.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        triton.runtime.driver.active.get_current_target()
