"""The calibration file: measured smoothing scales, and the checkpoint that they belong to."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from fp4_backend.cache import formats
from fp4_backend.options import check_file, replace_file

FORMAT_NAME = "fp4-backend calibration"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 256 << 20
REMEDY = "write one with `fp4-backend calibrate MODEL`"

# Part of the format: other values would give other digests.
_WHOLE_VALUES = 1 << 26
_SAMPLED_VALUES = 1 << 15


@dataclass(frozen=True)
class Calibration:
    model: str  # as it was named, for messages only
    checkpoint: str  # its `checkpoint_digest`
    scales: dict[str, torch.Tensor]  # by vLLM's layer name: FP32 [KV heads of all ranks, head size]

    def save(self, path: Path) -> None:
        """A file that is already there survives a failed write."""
        header = {"format": FORMAT_NAME, "version": str(FORMAT_VERSION), "model": self.model}
        replace_file(path, save(self.scales, {**header, "checkpoint": self.checkpoint}))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls._load(path)
        except SafetensorError:
            cause = "it is cut short or damaged, or is no safetensors file"
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"cannot use the calibration file {str(path)!r}: {cause}; {REMEDY}")

    @classmethod
    def load_for(cls, path: Path, checkpoint: Path) -> Self:
        """`load`, for the weights in the folder `checkpoint` alone."""
        calibration = cls.load(path)
        if calibration.checkpoint != checkpoint_digest(checkpoint):
            problem = f"the calibration file {str(path)!r} is for {calibration.model!r}"
            raise ValueError(f"{problem}, whose weights differ from these; {REMEDY}")
        return calibration

    @classmethod
    def _load(cls, path: Path) -> Self:
        check_file(path, MAX_FILE_BYTES)
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT_NAME or not {"version", "model", "checkpoint"} <= set(header):
                raise ValueError("it holds something else")
            if header["version"] != str(FORMAT_VERSION):
                found = header["version"]
                raise ValueError(f"its format is version {found!r}, and this release reads version {FORMAT_VERSION}")
            scales = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        if not scales or any(layer.dtype != torch.float32 or layer.dim() != 2 for layer in scales.values()):
            raise ValueError("it must hold a float32 matrix for each layer")
        for layer in scales.values():
            formats.check_smoothing(layer)
        return cls(header["model"], header["checkpoint"], scales)


def holds_calibration(path: Path) -> bool:
    try:
        check_file(path, MAX_FILE_BYTES)
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == FORMAT_NAME
    except (OSError, SafetensorError, ValueError):
        return False


def checkpoint_digest(folder: Path) -> str:
    """Identifies a checkpoint by its attention weights, wherever it lies and however it is cut into files.

    The first tensors count whole and the others by their first rows, so it is quick at any size.
    """
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    opened = [safe_open(file, "pt") for file in files if not holds_calibration(file)]
    tensors = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - not a dict
    if not tensors:
        raise ValueError(f"calibration files need a safetensors checkpoint, and {str(folder)!r} has none")
    names = [name for name in tensors if "attn" in name or "attention" in name] or list(tensors)
    digest, values = hashlib.sha256(), 0
    for name in sorted(names):
        stored = tensors[name].get_slice(name)
        shape = torch.Size(stored.get_shape())
        values += shape.numel()
        if values <= _WHOLE_VALUES or shape.numel() <= _SAMPLED_VALUES:
            tensor = tensors[name].get_tensor(name)
        else:
            tensor = stored[: max(1, _SAMPLED_VALUES * shape[0] // shape.numel())]
        digest.update(f"{name} {list(shape)}".encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
