import json
import struct

import pytest
import torch
from safetensors.torch import save, save_file

from fp4_backend.smoothing import calibration
from fp4_backend.smoothing.calibration import Calibration, checkpoint_digest

HEADER = {"format": "fp4-backend calibration", "version": "1", "model": "m", "checkpoint": "abc"}
WEIGHTS = {
    "layers.0.attn.k.weight": (torch.arange(512 * 128) % 251).bfloat16().view(512, 128),
    "layers.1.attn.k.weight": (torch.arange(512 * 128) % 241).bfloat16().view(512, 128),
    "layers.1.attn.k.bias": torch.arange(512.0),
    "layers.1.attn.scale": torch.tensor(2.0),
    "layers.1.mlp.weight": torch.ones(4, 4),
}


def digest(folder, *shards):
    folder.mkdir()
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors")
    return checkpoint_digest(folder)


def test_a_saved_file_loads_whole(tmp_path):
    scales = {"a.attn": torch.rand(2, 64) + 1, "b.attn": torch.rand(1, 128) + 1}
    Calibration("mödel", "abc", scales).save(tmp_path / "c.safetensors")
    loaded = Calibration.load(tmp_path / "c.safetensors")
    assert (loaded.model, loaded.checkpoint) == ("mödel", "abc")
    torch.testing.assert_close(loaded.scales, scales, atol=0, rtol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["c.safetensors"]


def test_version_1_files_always_load(tmp_path):
    header = json.dumps({"__metadata__": HEADER, "a": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}})
    (tmp_path / "c").write_bytes(struct.pack("<Q", len(header)) + header.encode() + struct.pack("<2f", 0.5, 4))
    assert Calibration.load(tmp_path / "c").scales["a"].tolist() == [[0.5, 4]]


def test_version_1_digests_never_change(tmp_path):
    assert (calibration._WHOLE_VALUES, calibration._SAMPLED_VALUES) == (1 << 26, 1 << 15)
    assert digest(tmp_path / "model", WEIGHTS)[:16] == "7a2b0ed3500d07c4"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short or damaged"),
        (save({"a": torch.ones(1, 64)}, HEADER)[:-4], "cut short or damaged"),
        (save({"a": torch.ones(1, 64)}), "holds something else"),
        (save({"a": torch.ones(1, 64)}, {**HEADER, "version": "2"}), "version '2', and this release reads version 1"),
        (save({"a": torch.ones(1, 64).half()}, HEADER), "a float32 matrix"),
        (save({"a": torch.zeros(1, 64)}, HEADER), "between 1/256 and 256"),
        (save({"a": torch.full((1, 64), torch.nan)}, HEADER), "between 1/256 and 256"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_refused_with_the_remedy(tmp_path, content, message):
    (tmp_path / "c").write_bytes(content)
    with pytest.raises(ValueError, match=f"{message}.*fp4-backend calibrate"):
        Calibration.load(tmp_path / "c")


@pytest.mark.parametrize("whole_values", [1 << 26, 1 << 16])
def test_the_digest_follows_the_attention_weights_and_not_the_files(tmp_path, monkeypatch, whole_values):
    monkeypatch.setattr(calibration, "_WHOLE_VALUES", whole_values)
    expected, items = digest(tmp_path / "one", WEIGHTS), list(WEIGHTS.items())
    assert digest(tmp_path / "two", dict(items[2:]), dict(items[:2])) == expected
    Calibration("m", "abc", {"x.attn": torch.ones(1, 64)}).save(tmp_path / "one/model-scales.safetensors")
    assert checkpoint_digest(tmp_path / "one") == expected
    for name, row in ("layers.0.attn.k.weight", 500), ("layers.1.attn.k.weight", 3), ("layers.1.attn.k.bias", 500):
        changed = WEIGHTS | {name: WEIGHTS[name].index_fill(0, torch.tensor(row), -1)}
        assert digest(tmp_path / name, changed) != expected


def test_a_checkpoint_without_safetensors_is_refused(tmp_path):
    with pytest.raises(ValueError, match="need a safetensors checkpoint"):
        checkpoint_digest(tmp_path)
