"""The entry points that vLLM calls in every process. They are idempotent, and load no kernels."""

import logging
import os
from importlib import import_module
from typing import Any

from fp4_backend.integrations.vllm import names
from fp4_backend.options import BACKEND_NAME, cpu_mode_requested

BACKEND_CLASS = f"{__package__}.selector.Fp4StreamSelector"
CPU_PLATFORM_CLASS = f"{__package__}.cpu.platform.Fp4CpuPlatform"

requested_platform: str | None = None  # `plan` names its own, before vLLM is imported


def register_backend() -> None:
    """Add FP4_STREAM to vLLM's backends. Another vLLM version keeps working without it."""
    from fp4_backend.integrations.vllm import hooks, metrics, parents

    problem = names.version_problem()
    if problem:
        logging.getLogger(__name__).warning(problem)
    else:
        hooks.install()
        metrics.install()
    parents.watch_modules()
    try:
        backend_member()
    except (ImportError, AttributeError):
        if not problem:
            raise


def backend_member() -> Any:
    backends = import_module(names.REGISTRY_MODULE).AttentionBackendEnum
    if BACKEND_NAME not in backends.__members__:
        member = backends.register(BACKEND_NAME, BACKEND_CLASS)
        # A spawned worker unpickles its configuration before it loads plugins.
        member.__reduce_ex__ = lambda protocol: (backend_member, ())
    return backends[BACKEND_NAME]


def select_platform() -> str | None:
    """Take over the platform only on request, or a user's GPU would go unused."""
    if not cpu_mode_requested():
        return requested_platform
    prepare_cpu_mode()
    return CPU_PLATFORM_CLASS


def prepare_cpu_mode() -> None:
    """vLLM's model runner launches Triton kernels, and accepts a Triton with no driver only like this."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"
