"""The files that an engine's weights came from, and a name for their contents."""

import hashlib
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

# In vLLM's order of preference, so that other copies of the weights beside them do not count.
_WEIGHT_FILES = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt", "*.gguf", "*.tensors")
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14


def checkpoint_folder(config: Any) -> Path:
    """Of the target model. One from the hub must have been downloaded."""
    drafting = config.speculative_config
    return _locate(drafting.target_model_config if drafting else config.model_config, config.load_config)


def weights_digest(model: Any, load: Any) -> str:
    """From evenly spaced samples of each file, so it is quick at any size and in any format."""
    digest = hashlib.sha256()
    for path in _weight_files(_locate(model, load)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _locate(model: Any, load: Any) -> Path:
    """A model that is not on this machine gives a path that does not exist."""
    if Path(model.model).exists():
        return Path(model.model)
    try:
        wanted: dict[str, Any] = {"revision": model.revision, "cache_dir": load.download_dir, "allow_patterns": []}
        return Path(snapshot_download(model.model, **wanted, local_files_only=True))
    except (OSError, ValueError):
        return Path(model.model)


def _weight_files(place: Path) -> list[Path]:
    return [place] if place.is_file() else next(filter(None, (sorted(place.glob(kind)) for kind in _WEIGHT_FILES)), [])
