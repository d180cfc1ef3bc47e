"""The class that vLLM knows as FP4_STREAM. By the layer, it stands for our dense or MLA backend, or a stock one."""

from typing import Any, ClassVar

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.announce import announce_stock_layers
from fp4_backend.integrations.vllm.backend import Fp4StreamBackend


class Fp4StreamSelector(Fp4StreamBackend):
    """vLLM validates each kind of layer, and then asks which class to load, with no arguments."""

    chosen: ClassVar[Any] = Fp4StreamBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        if layer["attn_type"] in names.UNCACHED_LAYERS:
            cls.chosen = _stock_backend(layer)
            announce_stock_layers(cls.chosen.get_name())
            return []
        cls.chosen = Fp4StreamBackend
        if layer["use_mla"]:
            from fp4_backend.integrations.vllm.mla.backend import Fp4LatentBackend
            from fp4_backend.integrations.vllm.mla.sparse import Fp4SparseLatentBackend

            cls.chosen = Fp4SparseLatentBackend if layer["use_sparse"] else Fp4LatentBackend
        return cls.chosen.validate_configuration(**layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls.chosen.full_cls_name()


def _stock_backend(layer: dict[str, Any]) -> Any:
    """What vLLM would choose without our flag."""
    from vllm.platforms import current_platform

    wanted = names.AttentionSelectorConfig(**{name: layer[name] for name in layer.keys() - {"device_capability"}})
    return names.resolve_obj_by_qualname(current_platform.get_attn_backend_cls(None, wanted))
