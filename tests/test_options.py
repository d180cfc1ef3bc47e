import json
import os
import pickle
import tomllib
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from fp4_backend.options import (
    RING_DEPTHS,
    Options,
    check_choice,
    cpu_mode_requested,
    replace_file,
    schema,
    valid_values,
)

ROOT = Path(__file__).parents[1]


def test_options_have_defaults_and_ignore_the_case_of_values():
    assert Options.parse({}) == Options("default", "auto", 32)
    assert Options.parse({"kernels": "Triton", "ring_tokens": 64}) == Options("default", "triton", 64)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kernel": "triton"}, "unknown fp4_backend option 'kernel'; valid options: preset, kernels, ring_tokens"),
        ({"preset": "thin"}, "preset='thin' is not supported; valid values: 'default', 'accurate', 'sparse'"),
        ({"preset": "accurate", "sparse_share": 0.5}, "sparse_share and repair_share do not work together; keep one"),
        ({"preset": "sparse", "native_prefill": True}, "sparse_share and native_prefill do not work together"),
        ({"repair_share": 0}, "valid values: 'off', a number above 0 and up to 1"),
        ({"native_repair": 1.5}, "valid values: a number from 0 to 1"),
        ({"native_terms": 1}, "valid values: 4, 3, 2"),
        *(
            ({"sparse_share": share}, "valid values: 'off', a number above 0 and up to 1")
            for share in (0, 1.5, True, "0.5", float("nan"))
        ),
        *(({"dense_below": length}, "valid values: a whole number from 0") for length in (-1, 64.0, "4k", 1 << 31)),
        ({"kernels": ["auto"]}, "valid values: 'auto', 'triton'"),
        ({"ring_tokens": 32.0}, "valid values: 32, 64"),
        ({"smoothing": "auto"}, "valid values: 'weights', 'off', a .safetensors file"),
        ({"smoothing": True}, "smoothing=True is not supported; valid values: 'weights', 'off'"),
        ({"smoothing": 0}, "smoothing=0 is not supported"),
        ({"repair_share": "on"}, "valid values: 'off', a number"),
        ({"native_repair": False}, "valid values: a number from 0 to 1"),
        ({"refit_keys": 1}, "valid values: True, False"),
        ({"kernels": "auto", "Kernels": "triton"}, "kernels is given twice"),
        ({"version": 1}, "unknown fp4_backend option 'version'"),
        ({"preset": "missing.toml"}, "cannot use the preset 'missing.toml': No such file"),
        ("default", "must be a mapping of options, not 'default'; valid options: preset"),
    ],
)
def test_bad_options_are_refused_with_the_valid_ones(given, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(given)


def test_all_faults_of_one_mapping_come_in_one_line():
    given = {"preset": "thin", "ring": 1, "ring_tokens": 48, "sparse_share": 0.5, "native_prefill": True}
    with pytest.raises(ValueError, match="preset='thin'") as refused:
        Options.parse(given | {"kernels": "auto", "KERNELS": "auto"})
    (line,) = str(refused.value).splitlines()
    for fault in "preset='thin'", "option 'ring'", "ring_tokens=48", "do not work together", "kernels is given twice":
        assert line.count(fault) == 1


@pytest.mark.parametrize("word", ["off", "Off", "no", "false", "False"])
def test_off_means_off_from_yaml_and_as_a_word(word):
    names = ["smoothing", "sparse_share", "repair_share", "refit_keys"]
    for value in yaml.safe_load(word), word:
        options = Options.parse({"preset": "accurate", **dict.fromkeys(names, value)})
        assert [getattr(options, name) for name in names] == ["off", "off", "off", False]


def test_options_arrive_from_a_yaml_file_and_from_dotted_flags(tmp_path):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("--additional-config", type=json.loads)
    given = {"smoothing": "off", "native_prefill": "on", "dequantize_fused_a": "yes", "refit_keys": "no"}
    given |= {"ring_tokens": "64", "repair_share": "0.25", "native_repair": "1"}
    lines = "".join(f"\n    {name}: {value}" for name, value in given.items())
    (file := tmp_path / "serve.yaml").write_text(f"additional-config:\n  fp4_backend:{lines}")
    dotted = [f"--additional-config.fp4_backend.{name}={value}" for name, value in given.items()]
    expected = Options(smoothing="off", native_prefill=True, dequantize_fused_a=True, refit_keys=False)
    expected = replace(expected, ring_tokens=64, repair_share=0.25, native_repair=1)
    for flags in ["--config", str(file)], dotted:
        assert Options.parse(parser.parse_args(flags).additional_config["fp4_backend"]) == expected


def test_options_are_checked_however_they_are_made_and_reach_other_processes():
    options = Options.parse({"preset": "sparse"})
    assert pickle.loads(pickle.dumps(options)) == Options.parse(asdict(options)) == options
    with pytest.raises(ValueError, match="ring_tokens=48 is not supported; valid values: 32, 64"):
        replace(options, ring_tokens=48)
    for name, value in ("kernels", "Triton"), ("ring_tokens", 32.0), ("dense_below", True):
        with pytest.raises(ValueError, match=f"^fp4_backend option {name}={value!r} is not supported"):
            check_choice(name, value)


@pytest.mark.parametrize(("value", "requested"), [("1", True), (" TRUE", True), ("0", False), ("", False)])
def test_cpu_mode_switch(monkeypatch, value, requested):
    monkeypatch.setenv("FP4_BACKEND_CPU", value)
    assert cpu_mode_requested() is requested


def test_an_unclear_cpu_mode_switch_is_refused(monkeypatch):
    monkeypatch.setenv("FP4_BACKEND_CPU", "maybe")
    with pytest.raises(ValueError, match="set it to 1 or 0"):
        cpu_mode_requested()


def test_the_schema_the_default_preset_and_the_code_agree():
    stored = json.loads((ROOT / "configs/schema.json").read_text())
    assert stored == schema(), "run: python -m fp4_backend.options > configs/schema.json"
    Draft202012Validator.check_schema(stored)
    defaults = {name: rule["default"] for name, rule in schema()["properties"].items() if name != "version"}
    assert defaults == asdict(Options()) == asdict(Options.parse({}))
    assert valid_values("ring_tokens") == list(RING_DEPTHS)


def test_every_preset_is_listed_valid_and_commented():
    presets = sorted((ROOT / "configs").glob("*.toml"))
    assert [path.stem for path in presets] == sorted(valid_values("preset"))
    for path in presets:
        Draft202012Validator(schema()).validate(tomllib.loads(path.read_text()))
        settings = [part for part in path.read_text().split("\n\n") if not part.startswith("version")]
        assert all(part.startswith("#") for part in settings)


def test_the_manual_lists_the_schemas_options():
    manual = (ROOT / "docs/serving.md").read_text()
    for name, rule in schema()["properties"].items():
        (row,) = [line for line in manual.splitlines() if line.startswith(f"| `{name}` |")]
        assert " ".join(rule["description"].split()) in row
        assert all(f"`{json.dumps(value).strip(chr(34))}`" in row for value in valid_values(name))


@pytest.mark.parametrize(
    "content",
    [
        b'ring_tokens = 64\nsmoothing = "Scales.safetensors"',
        b'\xef\xbb\xbf\r\nVersion = 1\r\nPreset = "Default"\r\n\r\n'
        b'RING_TOKENS = 64\r\nsmoothing = "Scales.safetensors"\r\n',
    ],
)
def test_a_preset_file_names_files_beside_itself_and_yields_to_other_options(tmp_path, content):
    (path := tmp_path / "Mine.TOML").write_bytes(content)
    options = Options.parse({"preset": path, "kernels": "triton"})
    assert (options.ring_tokens, options.kernels) == (64, "triton")
    assert options.calibration_file == tmp_path / "Scales.safetensors"
    assert Options.parse({"preset": str(path), "smoothing": "OFF"}).calibration_file is None


def test_an_option_can_settle_a_conflict_in_a_preset_file(tmp_path):
    (path := tmp_path / "mine.toml").write_text("sparse_share = 0.5\nrepair_share = 0.5")
    assert Options.parse({"preset": path, "repair_share": "off"}).sparse_share == 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ring_tokens = 48", "valid values: 32, 64"),
        (b"ring = 64\nkernels = 1", "kernels=1 is not supported.*unknown fp4_backend option 'ring'"),
        (b"version = 2", "version=2 is not supported"),
        (b"kernels = auto", "not valid TOML: .*line 1.*; write one option a line"),
        (b"\xef\xbb\xbf\r\n", "it is empty; name a TOML file"),
        pytest.param(b"kernels = " + b"[" * 5000, "too deeply nested", id="deep"),
        pytest.param(b"kernels = '%s'" % (b"x" * 5000), r"'x{199}\.\.\. is not supported", id="long"),
        (b'preset = "mine.toml"', "a built-in preset only"),
        ("kernels = 'auto'".encode("utf-16"), "save it as UTF-8"),
        pytest.param(b"#" * (2 << 20), "larger than 1 MiB; name a TOML file", id="huge"),
    ],
)
def test_a_bad_preset_file_is_named_with_its_fault(tmp_path, content, message):
    (path := tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(ValueError, match=f"mine.toml': .*{message}"):
        Options.parse({"preset": str(path)})


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    path, write = tmp_path / "scales", Path.write_bytes
    replace_file(path, b"old")

    def fill_the_disk(self, content):
        write(self, content[:1])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        replace_file(path, b"new")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"old"}


def test_replacing_a_file_keeps_its_link_and_its_permissions(tmp_path):
    (file := tmp_path / "report").touch(0o600)
    (link := tmp_path / "latest").symlink_to(file)
    replace_file(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_a_pipe_is_written_and_not_replaced():
    reader, writer = os.pipe()
    with open(reader, "rb") as received:
        with open(writer, "wb"):
            replace_file(Path(f"/dev/fd/{writer}"), b"new")
        assert received.read() == b"new"
