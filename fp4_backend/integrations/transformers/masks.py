"""A mask as its description. Our kernels need only its padding, and a long prompt's matrix would take gigabytes."""

from typing import Any

import numpy as np
import torch
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask, sliding_window_causal_mask_function

from fp4_backend.integrations.transformers.refusals import StandIn, refusal

_COMPARED_QUERIES = 512  # at once


class Mask(StandIn):
    """Holds the arguments of a function of `AttentionMaskInterface`."""

    misuse = str(refusal("this model, which computes with its attention mask itself"))
    ndim = 4  # Transformers then takes it for prepared

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.window: int | None = arguments.get("local_size")
        self.has_past = arguments["q_offset"] > 0
        self._matrices: dict[bool, torch.Tensor | None] = {}
        # Transformers forbids skipping a mask on which it has laid anything.
        is_plain = arguments["mask_function"] is causal_mask_function or arguments.get("allow_is_causal_skip")
        self._checked_windows = {self.window} if is_plain else set()

    def __getitem__(self, index: Any) -> "Mask":  # type: ignore[override]
        """Gemma 4 keeps only the last queries for layers that write no cache."""
        match index:
            case (batch, heads, slice(stop=None, step=None) as kept, keys) if batch == heads == keys == slice(None):
                queries = range(self.arguments["q_length"])[kept]
                last = {"q_offset": self.arguments["q_offset"] + queries.start, "q_length": len(queries)}
                mask = Mask(self.arguments | last)
                mask.has_past, mask._checked_windows = self.has_past, self._checked_windows.copy()
                return mask
        self._refuse()

    def matrix(self, additive: bool) -> torch.Tensor | None:
        if additive not in self._matrices:
            self._matrices[additive] = (eager_mask if additive else sdpa_mask)(**self.arguments)
        return self._matrices[additive]

    def real_tokens(self, batch: int, columns: int) -> np.ndarray:
        """Bool [batch, columns], false at padding. This waits for the GPU, if there is a padding mask."""
        padding = self.arguments["attention_mask"]
        if padding is None:
            return np.ones((batch, columns), bool)
        if padding.ndim != 2 or padding.shape[0] != batch or padding.shape[1] < columns:
            shape = list(padding.shape)
            raise ValueError(f"attention_mask must be [{batch}, {columns}], for the cached and new tokens, not {shape}")
        return padding[:, :columns].cpu().numpy().copy()

    def check_causal(self, window: int | None) -> None:
        """An overlay passes if it changes nothing, as that for images does in a prompt with none."""
        if window in self._checked_windows:
            return
        plain = causal_mask_function if window is None else sliding_window_causal_mask_function(window)
        given = self.arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        first, stop = given["q_offset"], given["q_offset"] + given["q_length"]
        for start in range(first, stop, _COMPARED_QUERIES):
            block = given | {"q_offset": start, "q_length": min(_COMPARED_QUERIES, stop - start)}
            if not torch.equal(sdpa_mask(**block), sdpa_mask(**block | {"mask_function": plain})):
                raise refusal("masks other than causal and sliding ones, such as those of encoders or for images")
        self._checked_windows.add(window)


def make_mask(**arguments: Any) -> Mask:
    if isinstance(arguments["attention_mask"], Mask):  # `generate` prepares a static cache's masks ahead
        return arguments["attention_mask"]
    return Mask(arguments | {"q_offset": int(arguments["q_offset"])})  # a static cache's grows in place
