import json
import os
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from fp4_backend.cli import main
from fp4_backend.cli.arguments import write_plot
from fp4_backend.common.device import DeviceInfo
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import doctor
from tests.models import HAS_GPU

WITHOUT_GPU = pytest.mark.skipif(HAS_GPU, reason="has a GPU")
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def servable(monkeypatch):
    """test_generate.py runs `doctor` with the real imports, which would put this process into the CPU mode."""
    monkeypatch.setattr(
        os, "environ", {**os.environ, "FP4_BACKEND_CPU": str(int(not HAS_GPU)), "VLLM_LOGGING_LEVEL": "INFO"}
    )
    monkeypatch.setattr(doctor, "_MODULES", {})


@pytest.fixture
def on_a_gpu(servable, monkeypatch):
    monkeypatch.setattr(doctor, "describe_installation", lambda: ({}, DeviceInfo("H200", (9, 0), 132, 227 << 10)))
    monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "0")


def problems(capsys):
    assert main(["doctor"]) == 1
    return capsys.readouterr().out.partition("Fix: ")[2]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fp4-backend {metadata.version('fp4-backend')}\n"


@pytest.mark.usefixtures("servable")
def test_doctor_reports_versions_and_kernels(tmp_path, capsys):
    assert main(["doctor", "--json", str(tmp_path / "doctor.json")]) == 0
    report = json.loads((tmp_path / "doctor.json").read_text())
    assert (report["version"], report["versions"]["vllm"]) == (1, metadata.version("vllm"))
    assert report["kernels"]["128"]["decode"] == ("gluon" if HAS_GPU else "reference")
    assert "Nothing to fix." in capsys.readouterr().out


@pytest.mark.usefixtures("servable")
@pytest.mark.parametrize(
    ("mode", "problem"),
    [
        pytest.param("0", "torch finds no GPU", marks=WITHOUT_GPU),
        ("maybe", "FP4_BACKEND_CPU='maybe' is not understood"),
    ],
)
def test_doctor_fails_with_no_device_to_serve_on(capsys, mode, problem):
    os.environ["FP4_BACKEND_CPU"] = mode
    assert problems(capsys).startswith(problem)


@pytest.mark.usefixtures("servable")
def test_doctor_fails_on_a_package_that_does_not_load_or_is_too_old(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken_vllm.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "_MODULES", {"broken_vllm": "vLLM"})
    assert problems(capsys).startswith("vLLM cannot be imported: undefined symbol")
    installed = names.installed_version
    monkeypatch.setattr(names, "installed_version", lambda name: "3.7.1" if name == "triton" else installed(name))
    assert "finds 3.7.1. Run: pip install 'triton>=3.8'" in problems(capsys)
    assert "triton>={}.{}".format(*doctor.MIN_TRITON) in PROJECT["dependencies"]


@pytest.mark.usefixtures("on_a_gpu")
def test_doctor_fails_where_triton_cannot_build_its_launcher(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    os.environ["CC"] = str(tmp_path / "cc")
    found = problems(capsys)
    assert all(need in found for need in ("needs a C compiler", f"needs Python.h in {tmp_path}"))
    if not HAS_GPU:
        (tmp_path / "Python.h").touch()
        (tmp_path / "cc").touch(0o700)
        assert problems(capsys).startswith("Triton cannot launch kernels")


def test_doctor_says_what_to_fix(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_PLUGINS", "another_plugin")
    monkeypatch.setattr(names, "SUPPORTED_RELEASES", ("9.9",))
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "Fix: FP4_STREAM needs vLLM 9.9" in printed
    assert "Fix: VLLM_PLUGINS leaves the backend out. Add fp4_backend" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan"], "give a model id or a folder"),
        (["generate", " "], "the prompt is empty"),
        (["generate", "Hello", "--model", "./no/such/model"], "does not exist; give --model a folder"),
        (["eval", "./no/such/model", "--tasks", "lookup"], "does not exist; give MODEL a folder"),
        (["eval", "any", "--text", "no-such.txt"], "'no-such.txt' is not a file"),
        (["eval", "any", "--preset", "fast"], "valid values: 'default', 'accurate', 'sparse', 'native', a .toml file"),
        (["eval", "any", "--options", '{"smoothing": "no.safetensors"}'], "No such file or directory; write one with"),
        (["eval", "any", "--peer", "fp4_stream"], "add a row for it with --options"),
        (["eval", "any", "--tasks", "gsm8k", "--max-kl", "1"], "--max-kl has nothing to judge; add perplexity"),
        (["eval", "any", "--tasks", "lookup", "--gsm8k", "a.jsonl"], "--gsm8k would go unused"),
        (["eval", "any", "--tasks", "lookup", "--engine-args", '{"speculative_config": {}}'], "leave it out"),
        (["eval", "any", "--text", "./a.json", "--json", "a.json"], "--json would overwrite the input"),
        (["eval", "any", "--json", "a.png", "--plot", "a.png"], "--plot would overwrite --json"),
        (["eval", "any", "--preset", "~no-such-user/a.toml"], "No such file or directory; name a TOML file"),
        (["eval", "any", "--text", "~no-such-user/a.txt"], "is not a file"),
        (["calibrate", "."], "choose an --output elsewhere"),
        (["calibrate", "any", "--length", "10"], "--length must be at least 80"),
        (["bench", "decode", "--head-size", "96"], "head size 96 is not supported"),
        (["bench", "decode", "--heads", "9"], "must be a multiple of --kv-heads 8"),
        (["bench", "decode", "--queries", "9"], "--queries must be from 1 to 8"),
        (["bench", "decode", "--queries", "4", "--shapes", "2x3-9"], "shorter than --queries 4"),
        (["bench", "decode", "--soft-cap", "0"], "leave it out for no cap"),
        (["bench", "decode", "--shapes", "999999999x1"], "more than 16384 requests"),
        (["bench", "decode", "--json", "a.png", "--plot", "a.png"], "--plot would overwrite --json"),
        (["bench", "decode", "--residual-planes", "both"], "would go unused; add --repair"),
        (["bench", "prefill", "--shapes", "1x2k+4x8-64@1k"], "time them with `fp4-backend bench decode --queries N`"),
        (["bench", "prefill", "--shapes", "999999999x9"], "more than 16384 requests"),
        (["bench", "prefill", "--shapes", "1x9@999999999k", "--window", "9"], "a request of more than"),
        (["bench", "prefill", "--heads", "9"], "must be a multiple of --kv-heads 8"),
        (["bench", "sparse", "--shapes", "1x8@8k"], "which the decode kernel serves"),
        (["bench", "sparse", "--heads", "128", "--kv-heads", "1"], "up to 64 query heads on a KV head"),
        (["bench", "sparse", "--accuracy", "a.json"], "--accuracy would go unused"),
        (["bench", "sparse", "--accuracy", "no-such.json", "--plot", "a.png"], "No such file or directory; write one"),
        (["bench", "sparse", "--accuracy", "a", "--json", "a", "--plot", "a.png"], "--json would overwrite --accuracy"),
        (["bench", "serve", "--options", '{"sparse_share": 2}'], "valid values"),
        (["bench", "serve", "--preset", "sparse", "--engine-args", '{"additional_config": 1}'], "leave it out"),
        (["bench", "serve", "./no/such/model"], "does not exist; give MODEL a folder"),
        (["bench", "serve", "--engine-args", '{"enable_prefix_caching": true}'], "leave it out of --engine-args"),
        (["bench", "serve", "--cache-memory", "1", "--engine-args", '{"kv_cache_memory_bytes": 1}'], "leave it out"),
        (["bench", "serve", "--engine-args", '{"additional_config": {"fp4_backend": {"a": 1}}}'], "valid options"),
        (["bench", "traffic", "--workloads", "chats"], "name a .toml file, or one of chat, agents"),
        (["bench", "traffic", "--workloads", "agents", "--rates", "3"], "--rates would go unused"),
        (["bench", "traffic", "--json", "a.png", "--plot", "a.png"], "--plot would overwrite --json"),
        (["bench", "traffic", "--engine-args", '{"kv_cache_dtype": "fp8"}'], "leave it out of --engine-args"),
        pytest.param(["bench", "traffic"], "name a small MODEL", marks=WITHOUT_GPU),
        pytest.param(["bench", "serve"], "name a small MODEL", marks=WITHOUT_GPU),
        pytest.param(["bench", "serve", "any", "--backends", "flashinfer-fp8"], "needs a GPU", marks=WITHOUT_GPU),
        pytest.param(["bench", "decode"], "no GPU was found", marks=WITHOUT_GPU),
        pytest.param(["bench", "prefill"], "no GPU was found", marks=WITHOUT_GPU),
        pytest.param(["bench", "sparse"], "no GPU was found", marks=WITHOUT_GPU),
        pytest.param(["bench", "native"], "no GPU was found", marks=WITHOUT_GPU),
    ],
)
def test_impossible_requests_get_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "decode", "--shapes", "0x4k"], "write it like 64x4096"),
        (["bench", "decode", "--shapes", "4x8k-1k"], "put the shorter length first"),
        (["bench", "decode", "--peers", "fa4"], "invalid choice"),
        (["bench", "decode", "--shapes", "1x2k@32k"], "write it like 64x4096"),
        (["bench", "prefill", "--shapes", "2k"], "write it like 1x2k, 1x2k@32k"),
        (["bench", "prefill", "--peers", "xqa-fp8"], "invalid choice"),
        (["bench", "sparse", "--shares", "2"], "write it like 1/8"),
        (["bench", "serve", "--shapes", "4x1k-2k"], "write it like 32x8192"),
        (["bench", "serve", "--cache-memory", "0"], "give GiB"),
        (["bench", "traffic", "--rates", "0"], "not a number above 0"),
        (["bench", "traffic", "--logs", "no/such/folder"], "a folder that exists"),
        (["generate", "Hello", "--max-tokens", "-1"], "not a positive whole number"),
        (["eval", "any", "--min-top-token", "95"], "write a share like 2% or 0.02"),
        (["eval", "any", "--max-kl", "nan"], "not a number of at least 0"),
        (["eval", "any", "--plot", "plot.doc"], "must end in .png or .svg or .pdf"),
        (["eval", "any", "--engine-args", "[1]"], "not a JSON object"),
        (["calibrate", "any", "-o", "scales.pt"], "must end in .safetensors"),
        (["doctor", "--json", "no/such/folder/report.json"], "a folder that exists"),
    ],
)
def test_malformed_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


NO_INPUTS = {
    "empty": Path.touch,
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "folder": Path.mkdir,
    "pipe": os.mkfifo,
    "device": lambda path: path.symlink_to("/dev/zero"),
    "loop": lambda path: path.symlink_to(path),
    "huge": lambda path: path.touch() or os.truncate(path, 2 << 30),  # sparse, so it takes no room
}


@pytest.mark.parametrize("make", NO_INPUTS.values(), ids=NO_INPUTS)
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("a.toml", "eval any --preset a.toml"),
        ("a.safetensors", 'eval any --options {"smoothing":"a.safetensors"}'),
        ("a.txt", "calibrate any --text a.txt"),
        ("a.parquet", "eval any --text a.parquet"),
        ("a.jsonl", "eval any --gsm8k a.jsonl"),
        ("a.json", "bench sparse --plot a.png --accuracy a.json"),
        ("a.toml", "bench traffic --workloads a.toml"),
    ],
)
def test_a_file_that_is_no_input_gets_one_line_with_a_remedy(tmp_path, monkeypatch, capsys, name, command, make):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / name)
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    cause, remedy = line.split("; ")
    assert name in cause
    assert {"give", "name", "save", "write", "unpack", "download"} & set(remedy.split())


def test_calibrate_does_not_wait_on_a_pipe_for_its_output(tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "a.safetensors")
    assert main(["calibrate", "any", "--output", str(pipe)]) == 1
    assert "is no calibration file" in capsys.readouterr().err


def test_calibrate_never_overwrites_another_file(tmp_path, capsys):
    (weights := tmp_path / "model.safetensors").write_bytes(b"weights")
    assert main(["calibrate", "any", "--output", str(weights), "--force"]) == 1
    assert "is no calibration file" in capsys.readouterr().err
    assert weights.read_bytes() == b"weights"


@pytest.mark.parametrize("scale", ["log", "symlog"])
def test_a_logarithmic_axis_shows_plain_numbers(tmp_path, scale):
    def draw():
        figure = Figure()
        figure.add_subplot(yscale=scale).plot([20, 3000])
        return figure

    write_plot(tmp_path / "plot.svg", draw)
    picture = (tmp_path / "plot.svg").read_text()
    assert "<!-- 1000 -->" in picture
    assert "mathdefault" not in picture
