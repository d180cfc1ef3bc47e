"""vLLM's CUDA platform, for a GPU that is only described. It chooses models' code, kernels and defaults."""

from typing import Any

from fp4_backend.integrations.shared.refusals import refuse
from fp4_backend.integrations.vllm.names import CudaPlatformBase, DeviceCapability
from fp4_backend.integrations.vllm.selection import is_ours
from fp4_backend.integrations.vllm.tools.planning import stand_ins


class PlannedPlatform(CudaPlatformBase):
    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*stand_ins.gpu.capability)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return stand_ins.gpu.name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return stand_ins.gpu.memory

    @classmethod
    def device_count(cls) -> int:
        return 1 << 16

    def is_cumem_allocator_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if is_ours(selected_backend):  # the parent would fold our reasons into a line of its own
            layer = attn_selector_config._asdict() | {"device_capability": cls.get_device_capability()}
            refuse(selected_backend.get_class().validate_configuration(**layer))
        return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
