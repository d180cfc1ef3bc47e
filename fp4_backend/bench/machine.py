"""What every benchmark's report says of where it ran."""

from typing import Any

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import doctor


def describe_machine() -> dict[str, Any]:
    versions, device = doctor.describe_installation()
    peers = {"flashinfer": names.installed_version("flashinfer-python")}
    return {"device": device.name, "versions": versions | peers}
