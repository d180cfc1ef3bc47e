from types import SimpleNamespace

import pytest
import torch

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import doctor
from tests.bench import stand_ins


@pytest.fixture
def pretend_hopper(monkeypatch):
    """With 1 GiB free, no L2, and PyTorch for FlashAttention."""
    machine = doctor.describe_installation()
    monkeypatch.setattr(doctor, "describe_installation", lambda: machine)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(L2_cache_size=0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 1 << 30))
    kernels = stand_ins.flash_attention, stand_ins.scheduler_metadata, stand_ins.write_to_cache
    for name, stand_in in zip(names.GPU_MODULES, kernels, strict=True):
        monkeypatch.setitem(vars(names), name, stand_in)
