"""Building a model of any size in a few megabytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MAX_REAL_ELEMENTS = 1 << 16
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.arange, torch.rand, torch.randn, torch.eye}


class ShapesOnly(TorchFunctionMode):
    """Large tensors go to the meta device. Small ones are real, since layers read them as they are built."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        keywords = dict(keywords or {})
        if function in _FACTORIES:
            device, keywords = keywords.pop("device", None), keywords | {"pin_memory": False}
            shape = function(*arguments, **keywords, device="meta")
            if shape.numel() > _MAX_REAL_ELEMENTS or str(device) == "meta":
                return shape
            return function(*arguments, **keywords, device="cpu")
        if function in (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu):  # all stay where they are
            types = [each for each in (*arguments[1:], *keywords.values()) if hasattr(each, "is_floating_point")]
            return arguments[0].to(getattr(types[0], "dtype", types[0])) if types else arguments[0]
        if keywords.get("device") is not None and str(keywords["device"]) != "meta":
            keywords["device"] = "cpu"
        if any(isinstance(each, torch.Tensor) and each.is_meta for each in arguments):
            arguments = tuple(each.to("meta") if isinstance(each, torch.Tensor) else each for each in arguments)
        return function(*arguments, **keywords)
