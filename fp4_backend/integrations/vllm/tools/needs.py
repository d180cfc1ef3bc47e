"""What serving needs of an installation, each with its remedy."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path

from packaging.version import Version

from fp4_backend.common.device import DeviceInfo
from fp4_backend.integrations.vllm import names, plugin
from fp4_backend.integrations.vllm.tools import logs
from fp4_backend.integrations.vllm.tools.messages import cause_of
from fp4_backend.options import BACKEND_NAME

MIN_TRITON = (3, 8)
_MODULES = {"triton": "Triton", names.LLM_MODULE: "vLLM", f"{plugin.__package__}.impl": BACKEND_NAME}


def unmet(device: DeviceInfo) -> list[str]:
    """Those that show without loading anything."""
    return [*_packages(), *_plugins(device), *(_build_tools() if device.is_gpu else ())]


def start_up_problem(device: DeviceInfo) -> str | None:
    """Takes an engine's first steps, since a package can be there and still not load."""
    logs.quieten()
    if not device.is_gpu:
        plugin.prepare_cpu_mode()
    for module, name in _MODULES.items():
        try:
            import_module(module)
        except Exception as error:  # a broken package raises all kinds
            remedy = "Install this package with its vllm extra in a fresh environment."
            return f"{name} cannot be imported: {cause_of(error)}. {remedy}"
    try:
        if device.is_gpu:
            _start_triton()
    except Exception as error:
        return (
            f"Triton cannot launch kernels: {cause_of(error)}. Check the C compiler, and that ldconfig finds libcuda."
        )
    return None


def _packages() -> Iterator[str]:
    if problem := names.version_problem():
        yield problem
    if not (triton := names.installed_version("triton")) or Version(triton).release < MIN_TRITON:
        wanted, found = ".".join(map(str, MIN_TRITON)), triton or "none"
        yield f"{BACKEND_NAME} needs Triton {wanted} or later, and finds {found}. Run: pip install 'triton>={wanted}'"


def _plugins(device: DeviceInfo) -> Iterator[str]:
    groups = ["vllm.general_plugins"] if device.is_gpu else ["vllm.general_plugins", "vllm.platform_plugins"]
    entries = [entry for group in groups for entry in metadata.entry_points(group=group)]
    needed = {entry.name for entry in entries if entry.module == plugin.__name__}
    if not needed:
        yield f"vLLM cannot see {BACKEND_NAME}. Install the package with pip; PYTHONPATH is not enough."
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and (missing := needed - set(allowed.split(","))):
        yield f"VLLM_PLUGINS leaves the backend out. Add {','.join(sorted(missing))} to it, or unset it."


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
