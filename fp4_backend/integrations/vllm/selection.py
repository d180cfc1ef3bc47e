"""Whether an engine has asked for FP4_STREAM: for all layers, or only for some kinds or its draft model."""

from typing import Any

from fp4_backend.options import BACKEND_NAME, cpu_mode_requested


def is_ours(backend: Any) -> bool:
    """For the engine's main backend, as a name or a member of vLLM's list. The CPU mode has no other default."""
    name = str(getattr(backend, "name", backend)).upper()
    return cpu_mode_requested() if name in ("NONE", "AUTO") else name == BACKEND_NAME


def named_backends(config: Any) -> dict[str, str]:
    """By what each is named for: the engine, its draft model, or a kind of layer."""
    attention, drafting = config.attention_config, config.speculative_config
    named = {"main": attention.backend, "draft": drafting and drafting.attention_backend, **attention.backend_per_kind}
    return {role: backend.name for role, backend in named.items() if backend is not None}


def selects_backend(config: Any) -> bool:
    return is_ours(config.attention_config.backend) or BACKEND_NAME in named_backends(config).values()
