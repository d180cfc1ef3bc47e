"""The class that vLLM knows as FP4_STREAM. It stands for the dense backend or the MLA one, by the layer."""

from typing import Any, ClassVar

from fp4_backend.integrations.vllm.backend import Fp4StreamBackend


class Fp4StreamSelector(Fp4StreamBackend):
    """vLLM validates each kind of layer, and then asks which class to load, with no arguments."""

    chosen: ClassVar[type[Fp4StreamBackend]] = Fp4StreamBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        cls.chosen = Fp4StreamBackend
        if layer["use_mla"]:
            from fp4_backend.integrations.vllm.mla import Fp4LatentBackend

            cls.chosen = Fp4LatentBackend
        return cls.chosen.validate_configuration(**layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls.chosen.full_cls_name()
