"""Copying a plan's tables to the GPU without waiting for it."""

import numpy as np
import torch

_INLINE_COPY_BYTES = 64 << 10  # CUDA copies this much from pageable memory without waiting for the GPU


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    host = torch.from_numpy(array)
    if array.nbytes > _INLINE_COPY_BYTES and device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
