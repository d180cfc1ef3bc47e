"""What every benchmark's report says of where it ran."""

from typing import Any

from fp4_backend.integrations.vllm import doctor, names


def describe_machine() -> dict[str, Any]:
    found = doctor.diagnose()
    peers = {"flashinfer": names.installed_version("flashinfer-python")}
    return {"device": found.device.name, "versions": found.versions | peers}
