"""What is built, and what works with each part of the requirements. scripts/check-install does real installs."""

import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fp4_backend.cli import EXTRAS
from tests.models import engine_environment

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OPTIONAL = PROJECT["optional-dependencies"]
TOOLS = ("fp4_backend.bench", "fp4_backend.cli", "fp4_backend.evals", "fp4_backend.integrations.vllm.tools")
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("fp4_backend/**/[!_]*.py")
)
SGLANG = "fp4_backend.integrations.sglang"
SERVING_MODULES = [name for name in MODULES if not name.startswith((*TOOLS, SGLANG))]
CUTE_MODULE = "fp4_backend.mla.fused_a.kernel"


@cache
def brought_by(*lines):
    """Every requirement that installing these would meet."""
    found, waiting = set(), set(map(Requirement, lines))
    while waiting:
        found.add(wanted := waiting.pop())
        for need in map(Requirement, metadata.requires(wanted.name) or []):
            applies = not need.marker or any(need.marker.evaluate({"extra": name}) for name in ["", *wanted.extras])
            if applies and need not in found:
                waiting.add(need)
    return found


def python_with_only(folder, *lines):
    """Runs in an environment of links to those packages, and to our own metadata."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for package in map(metadata.distribution, {"fp4-backend", *(need.name for need in brought_by(*lines))}):
        for name in {line.split(",")[0].split("/")[0] for line in (package.read_text("RECORD") or "").splitlines()}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    run = partial(subprocess.run, cwd=ROOT, env=engine_environment(), capture_output=True, text=True)
    return lambda *arguments: run([folder / "bin/python", *arguments])


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return python_with_only(tmp_path_factory.mktemp("bare"), *PROJECT["dependencies"])


@pytest.fixture(scope="module")
def serving_image(tmp_path_factory):
    return python_with_only(tmp_path_factory.mktemp("image"), "vllm")


@pytest.mark.parametrize("line", [*PROJECT["dependencies"], *OPTIONAL["cute"]])
def test_every_installation_of_vllm_meets_our_requirement(line):
    ours = Requirement(line)
    theirs = [need for need in brought_by("vllm") if canonicalize_name(need.name) == ours.name]
    floors = [bound.version for need in theirs for bound in need.specifier if bound.operator in ("==", ">=", "~=")]
    assert theirs
    assert all(bound.operator == ">=" for bound in ours.specifier)
    assert not ours.specifier or any(floor in ours.specifier for floor in floors)


def test_the_library_needs_no_extra(bare):
    library = [name for name in SERVING_MODULES if ".integrations." not in name and name != CUTE_MODULE]
    process = bare("-c", f"from fp4_backend import *; import {', '.join(library)}")
    assert process.returncode == 0, process.stderr


def test_the_transformers_integration_needs_only_its_extra(tmp_path):
    python = python_with_only(tmp_path, *PROJECT["dependencies"], *OPTIONAL["transformers"])
    example = """
import importlib.util, torch, transformers
from fp4_backend.integrations.transformers import FP4Cache
assert not importlib.util.find_spec("vllm")
config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=1, attn_implementation="fp4_stream")
model = transformers.GPT2LMHeadModel(config).bfloat16().eval()
print(model.generate(torch.tensor([[1, 2]]), cache=FP4Cache(model), max_new_tokens=3).shape[1])
"""
    process = python("-c", example)
    assert process.stdout == "5\n", process.stderr


def test_serving_and_generate_need_only_vllm(serving_image):
    modules = ["fp4_backend.integrations.vllm.tools.generate", *SERVING_MODULES]
    process = serving_image("-c", f"import {', '.join(modules)}")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("command", "status", "output"),
    [("--help", 0, "usage: "), ("--version", 0, "fp4-backend "), ("doctor", 1, "but vLLM is not installed")],
)
def test_help_and_doctor_need_no_extra(bare, command, status, output):
    process = bare("-m", "fp4_backend", command)
    assert process.returncode == status, process.stderr
    assert output in process.stdout


@pytest.mark.parametrize(
    ("environment", "command", "extra"),
    [
        ("bare", "generate Hello", "vllm"),
        ("bare", "bench decode", "vllm"),
        ("serving_image", "eval any", "tools"),
        ("serving_image", "calibrate any", "tools"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(request, environment, command, extra):
    process = request.getfixturevalue(environment)("-m", "fp4_backend", *command.split())
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert line.endswith(f"needs the {extra} extra. Run: pip install 'fp4-backend[{extra}]'")


def test_the_commands_know_every_package_of_the_tools():
    assert sorted(EXTRAS["tools"]) == sorted(Requirement(line).name for line in OPTIONAL["tools"])


def test_wheels_from_a_checkout_and_from_the_sdist_are_whole(tmp_path):
    for name in "fp4_backend", "configs":
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "-c", "import sys, setuptools.build_meta as meta; getattr(meta, sys.argv[1])('dist')"]
    subprocess.run([*build, "build_sdist"], cwd=tmp_path, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("dist/*.tar.gz")), tmp_path / "unpacked")
    files = [*tmp_path.glob("fp4_backend/presets/*"), *tmp_path.glob("fp4_backend/**/*.*")]
    for source in tmp_path, *(tmp_path / "unpacked").iterdir():
        subprocess.run([*build, "build_wheel"], cwd=source, check=True, capture_output=True)
        with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
            for path in files:
                assert wheel.read(path.relative_to(tmp_path).as_posix()) == path.read_bytes()
            assert any(name.endswith("licenses/LICENSE") for name in wheel.namelist())
