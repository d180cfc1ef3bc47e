"""The entry points that SGLang calls in every process. They load no kernels, and other backends pass through."""

import logging
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.settings import NAME
from fp4_backend.integrations.shared.releases import Plugin
from fp4_backend.options import BACKEND_NAME, cpu_mode_requested

PLUGIN = Plugin(
    "SGLang",
    names.version_problem,
    __name__,
    ("sglang.srt.plugins", "sglang.srt.platforms"),
    "SGLANG_PLUGINS",
    {"triton": "Triton", names.MODULES["Scheduler"]: "SGLang", f"{__package__}.hooks": BACKEND_NAME},
)
# SGLang's steps that resolve its arguments, and the function of `launch` that goes around each.
_RESOLUTION_STEPS = {
    "handle_cuda_graph_config": "adapt",
    "handle_model_specific_adjustments": "pass_for_stock",
    "validate_deepep_v2_dispatch_token_budget": "finish",  # the last
}


@cache
def register_backend() -> None:
    """Another release of SGLang keeps working without it."""
    if problem := names.version_problem():
        logging.getLogger(__name__).warning(problem)
        return
    names.add_attention_backend_choices([NAME])
    for step, function in _RESOLUTION_STEPS.items():
        names.register_resolution_hook(step)(partial(_resolve, function))
    names.HookRegistry.register(names.SCHEDULER_START, _start_scheduler, names.HookType.AROUND)


def select_platform() -> str | None:
    """Take over the platform only on request, or a user's GPU would go unused."""
    if not cpu_mode_requested():
        return None
    # The scheduler's process inherits them.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")
    return f"{__package__}.cpu.Fp4CpuPlatform"


def _resolve(function: str, arguments: Any, step: Callable[[Any], None]) -> None:
    given = arguments.attention_backend, arguments.prefill_attention_backend, arguments.decode_attention_backend
    if NAME not in (*given, arguments.speculative_draft_attention_backend):
        return step(arguments)
    from fp4_backend.integrations.sglang import launch

    return getattr(launch, function)(arguments, step)


def _start_scheduler(start: Callable[..., None], scheduler: Any, *arguments: Any, **keywords: Any) -> None:
    if NAME not in names.attention_backends():
        return start(scheduler, *arguments, **keywords)
    from fp4_backend.integrations.sglang import hooks

    hooks.install()
    start(scheduler, *arguments, **keywords)
    return hooks.start_serving(scheduler)
