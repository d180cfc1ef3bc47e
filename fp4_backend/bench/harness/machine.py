"""The machine that a benchmark runs on."""

from typing import Any

import torch

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import doctor


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise ValueError("this benchmark times GPU kernels, and no GPU was found; `fp4-backend doctor` says more")


def describe_machine() -> dict[str, Any]:
    versions, device = doctor.describe_installation()
    peers = {"flashinfer": names.installed_version("flashinfer-python")}
    return {"device": device.name, "versions": versions | peers}
