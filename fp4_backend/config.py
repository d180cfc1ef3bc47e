"""The backend's options and environment. presets/schema.json says which options exist, and what they take."""

import json
import math
import os
import stat
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

BACKEND_NAME = "FP4_STREAM"
OPTIONS_KEY = "fp4_backend"
CPU_MODE_VARIABLE = "FP4_BACKEND_CPU"
PRESETS_FOLDER = Path(__file__).parent / "presets"
MAX_PRESET_BYTES = 1 << 20
_MAX_QUOTED_CHARACTERS = 200

Kernels = Literal["auto", "triton"]
SparsePass = Literal["auto", "queries", "keys"]
SPARSE_PASSES: tuple[SparsePass, ...] = ("queries", "keys")  # what "auto" chooses between
ResidualPlanes = Literal["keys", "both"]
RING_DEPTHS = (32, 64)
DENSE_BELOW = 4096
REPAIR_SHARE = 0.0625
NATIVE_REPAIR, NATIVE_TERMS = 0.25, 4
MAX_SHORT_QUERIES = 8  # a token and its drafts: what the decode kernel takes of one request
MAX_FUSED_A_TOKENS = 16


@cache
def schema() -> dict[str, Any]:
    return json.loads((PRESETS_FOLDER / "schema.json").read_text(encoding="utf-8"))


def valid_values(name: str) -> list[object]:
    """The fixed values that an option takes."""
    return list(_fixed_values(name))


def check_choice(name: str, value: object) -> None:
    # Every attention call checks `kernels`, so fixed values skip the validator.
    if any(type(value) is type(choice) and value == choice for choice in _fixed_values(name)):
        return
    from jsonschema import Draft202012Validator

    # JSON Schema counts 32.0 as an integer, and kernels do not. It also finds NaN within any range.
    fractions = any(form.get("type") == "number" for form in _forms(name))
    stray_float = isinstance(value, float) and not (fractions and math.isfinite(value))
    if stray_float or not Draft202012Validator(schema()["properties"][name]).is_valid(value):
        valid = [*map(repr, valid_values(name)), *(form["title"] for form in _forms(name) if "title" in form)]
        given = f"{name}={_quoted(value)}"
        raise ValueError(f"{OPTIONS_KEY} option {given} is not supported; valid values: {', '.join(valid)}")


@dataclass(frozen=True)
class Options:
    """What `additional_config={"fp4_backend": {...}}` may set."""

    preset: str = "default"
    kernels: Kernels = "auto"
    ring_tokens: int = RING_DEPTHS[0]
    smoothing: str = "weights"
    refit_keys: bool = True
    sparse_share: float | Literal["off"] = "off"
    dense_below: int = DENSE_BELOW
    sparse_pass: SparsePass = "auto"
    repair_share: float | Literal["off"] = "off"
    residual_planes: ResidualPlanes = "keys"
    native_prefill: bool = False
    native_repair: float = NATIVE_REPAIR
    native_terms: int = NATIVE_TERMS
    dequantize_fused_a: bool = False

    def __post_init__(self) -> None:
        for option in fields(self):
            check_choice(option.name, getattr(self, option.name))
        if self.sparse_share != "off" and (self.repair_share != "off" or self.native_prefill):
            other = "native_prefill" if self.native_prefill else "repair_share"
            raise ValueError(f"{OPTIONS_KEY} options sparse_share and {other} do not work together; keep one")

    @classmethod
    def parse(cls, given: object) -> Self:
        """The preset's options, overridden by the others that are given."""
        values = _check_options(given, [option.name for option in fields(cls)])
        return cls(**_read_preset(values.get("preset", cls.preset)) | values)

    @property
    def stored_planes(self) -> ResidualPlanes | None:
        """The residuals that pages carry."""
        return None if self.repair_share == "off" else self.residual_planes

    @property
    def calibration_file(self) -> Path | None:
        return None if self.smoothing in valid_values("smoothing") else user_path(self.smoothing)


@cache
def _fixed_values(name: str) -> tuple[object, ...]:
    return tuple(value for form in _forms(name) for value in form.get("enum", ()))


def _forms(name: str) -> list[dict[str, Any]]:
    rule = schema()["properties"][name]
    return rule.get("anyOf", [rule])


def _check_options(given: object, names: list[str]) -> dict[str, Any]:
    """Names and fixed values may come in any letter case. Paths keep theirs."""
    valid = ", ".join(names)
    if not isinstance(given, Mapping):
        raise ValueError(f"{OPTIONS_KEY} must be a mapping of options, not {given!r}; valid options: {valid}")
    values: dict[str, Any] = {}
    for written, value in given.items():
        name = str(written).lower()
        if name not in names:
            raise ValueError(f"unknown {OPTIONS_KEY} option {_quoted(written)}; valid options: {valid}")
        if name in values:
            raise ValueError(f"{OPTIONS_KEY} option {name} is given twice; keep one")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        values[name] = value.lower() if isinstance(value, str) and value.lower() in valid_values(name) else value
        check_choice(name, values[name])
    return values


def _read_preset(preset: str) -> dict[str, Any]:
    built_in = preset in valid_values("preset")
    path = PRESETS_FOLDER / f"{preset}.toml" if built_in else user_path(preset)
    try:
        values = _check_options(_read_toml(path), list(schema()["properties"]))
        base = values.pop("preset", Options.preset)
        if base not in valid_values("preset"):
            raise ValueError(f"a file can start from a built-in preset only, not from {_quoted(base)}")
    except ValueError as error:
        raise ValueError(f"cannot use the preset {str(path)!r}: {error}") from None
    values.pop("version", None)
    if values.get("smoothing", Options.smoothing) not in valid_values("smoothing"):
        values["smoothing"] = str(path.parent / user_path(values["smoothing"]))
    return values if built_in else _read_preset(base) | values


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        check_file(path, MAX_PRESET_BYTES)
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():  # as a failed copy leaves it, and it would silently give the default
            raise ValueError("it is empty")
    except UnicodeError:
        raise ValueError("it is not UTF-8; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        remedy = f"name a TOML file of options, or one of {', '.join(map(str, valid_values('preset')))}"
        raise ValueError(f"{getattr(error, 'strerror', error)}; {remedy}") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, tomllib.TOMLDecodeError) else "a value is too long or too deeply nested"
        raise ValueError(f'it is not valid TOML: {cause}; write one option a line, like kernels = "auto"') from None


def _quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:_MAX_QUOTED_CHARACTERS]}..."


def user_path(text: str) -> Path:
    """Unlike Path.expanduser, it leaves an unknown ~name alone, which is then a missing file like any other."""
    return Path(os.path.expanduser(text))


def check_file(path: Path, max_bytes: int) -> None:
    """Before a file that an option names is opened: a pipe would wait for ever, and a device may never end."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise ValueError("it is a folder" if stat.S_ISDIR(found.st_mode) else "it is a pipe or a device")
    if found.st_size > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB")


def replace_file(path: Path, content: bytes) -> None:
    """Readers find the old file or the new one, whole, also after a failed write."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def cpu_mode_requested() -> bool:
    value = os.environ.get(CPU_MODE_VARIABLE, "")
    if value.strip().lower() in ("1", "true", "yes", "on"):
        return True
    if value.strip().lower() in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{CPU_MODE_VARIABLE}={value!r} is not understood; set it to 1 or 0")
