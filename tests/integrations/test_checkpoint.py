"""Finding the files that an engine's weights came from."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from fp4_backend.integrations.vllm.scales.checkpoint import checkpoint_folder, weights_digest
from fp4_backend.smoothing.calibration import checkpoint_digest

COMMIT = "0123456789" * 4
WEIGHTS = {f"layers.{layer}.attention.wk.weight": torch.full((4, 4), layer + 0.5) for layer in range(2)}


def download(cache, stem, weights=WEIGHTS):
    """As `--download-dir` holds a hub model: its shards alone, since vLLM keeps the other files elsewhere."""
    repository = cache / "models--maker--model"
    for folder in repository / "refs", repository / "snapshots" / COMMIT:
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    for number, (name, weight) in enumerate(weights.items(), 1):
        save_file({name: weight}, folder / f"{stem}-{number:05}-of-{len(weights):05}.safetensors")
    model, load = SimpleNamespace(model="maker/model", revision=None), SimpleNamespace(download_dir=str(cache))
    return SimpleNamespace(model_config=model, load_config=load, speculative_config=None)


@pytest.mark.parametrize("stem", ["model", "consolidated"])
def test_shards_in_a_download_dir_are_the_checkpoint_that_a_calibration_file_names(tmp_path, stem):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    assert checkpoint_digest(checkpoint_folder(download(tmp_path / "cache", stem))) == checkpoint_digest(tmp_path)


@pytest.mark.parametrize("stem", ["model", "consolidated"])
def test_the_digest_of_downloaded_weights_follows_every_shard(tmp_path, stem):
    tuned = WEIGHTS | {"layers.1.attention.wk.weight": torch.ones(4, 4)}
    engines = [download(tmp_path / str(n), stem, weights) for n, weights in enumerate([WEIGHTS, WEIGHTS, tuned])]
    first, copy, other = (weights_digest(engine.model_config, engine.load_config) for engine in engines)
    assert first == copy != other
