"""The backend's options and environment, validated."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

BACKEND_NAME = "FP4_STREAM"
OPTIONS_KEY = "fp4_backend"
CPU_MODE_VARIABLE = "FP4_BACKEND_CPU"

Kernels = Literal["auto", "triton"]
RING_DEPTHS = (32, 64)

_CHOICES: dict[str, tuple[object, ...]] = {
    "preset": ("default",),
    "kernels": get_args(Kernels),
    "ring_tokens": RING_DEPTHS,
}


def check_choice(name: str, value: object) -> None:
    choices = _CHOICES[name]
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        valid = ", ".join(map(repr, choices))
        raise ValueError(f"{OPTIONS_KEY} option {name}={value!r} is not supported; valid values: {valid}")


@dataclass(frozen=True)
class Options:
    """What `additional_config={"fp4_backend": {...}}` may set. docs/serving.md explains each."""

    preset: str = "default"
    kernels: Kernels = "auto"
    ring_tokens: int = RING_DEPTHS[0]

    def __post_init__(self) -> None:
        for name in _CHOICES:
            check_choice(name, getattr(self, name))

    @classmethod
    def parse(cls, given: object) -> Self:
        valid = ", ".join(_CHOICES)
        if not isinstance(given, Mapping):
            raise ValueError(f"{OPTIONS_KEY} must be a mapping of options, not {given!r}; valid options: {valid}")
        if unknown := [name for name in given if name not in _CHOICES]:
            raise ValueError(f"unknown {OPTIONS_KEY} option {unknown[0]!r}; valid options: {valid}")
        values: dict[str, Any] = {name: _fold_case(value) for name, value in given.items()}
        return cls(**values)


def _fold_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def cpu_mode_requested() -> bool:
    value = os.environ.get(CPU_MODE_VARIABLE, "")
    if value.strip().lower() in ("1", "true", "yes", "on"):
        return True
    if value.strip().lower() in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{CPU_MODE_VARIABLE}={value!r} is not understood; set it to 1 or 0")
