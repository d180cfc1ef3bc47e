"""The backend's options and environment. `python -m fp4_backend.options` prints configs/schema.json."""

import json
import os
import shutil
import stat
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self, get_type_hints

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.dataclasses import dataclass

BACKEND_NAME = "FP4_STREAM"
OPTIONS_KEY = "fp4_backend"
CPU_MODE_VARIABLE = "FP4_BACKEND_CPU"
PRESETS_FOLDER = Path(__file__).parent / "presets"
MAX_PRESET_BYTES = 1 << 20
_MAX_QUOTED_CHARACTERS = 200
_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)

Kernels = Literal["auto", "triton"]
PrefillBits = Literal[8, 16]
ResidualPlanes = Literal["keys", "both"]
RING_DEPTHS: tuple[Literal[32, 64], ...] = (32, 64)
DENSE_BELOW = 4096
REPAIR_SHARE = 0.0625
NATIVE_REPAIR = 0.25
NATIVE_TERMS: Final = 4
MAX_SHORT_QUERIES = 8  # a token and its drafts: what the decode kernel takes of one request
MAX_FUSED_A_TOKENS = 16

# A title is how messages name the values that are not fixed.
_TomlFile = Annotated[str, Field(title="a .toml file", pattern=r"\.[tT][oO][mM][lL]$")]
_ScalesFile = Annotated[
    str, Field(title="a .safetensors file", pattern=r"\.[sS][aA][fF][eE][tT][eE][nN][sS][oO][rR][sS]$")
]
_Share = Annotated[float, Field(title="a number above 0 and up to 1", gt=0, le=1)]
_Whole = BeforeValidator(TypeAdapter(StrictInt).validate_python)  # a Literal alone takes 32.0, and kernels do not
_STRICT = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)


@dataclass(frozen=True, config=_STRICT)
class Options:
    """What `additional_config={"fp4_backend": {...}}` may set."""

    preset: Literal["default", "accurate", "sparse", "native"] | _TomlFile = "default"
    """Where the other options start from: a built-in preset, or a TOML file of options"""
    kernels: Kernels = "auto"
    """`auto` takes the fastest kernels on a GPU, and the PyTorch reference on a CPU.
    `triton` takes the portable kernels, interpreted on a CPU"""
    ring_tokens: Annotated[Literal[32, 64], _Whole] = RING_DEPTHS[0]
    """How many of a request's latest tokens keep a second, finer plane.
    More than 16 speculative tokens raise it to 64"""
    smoothing: Literal["weights", "off"] | _ScalesFile = "weights"
    """Where the scales that tame outlier channels come from. With `weights` they are measured on a fixed probe
    through the model, and again whenever the weights change. A file comes from `fp4-backend calibrate`"""
    refit_keys: bool = True
    """Whether a key's row factor and anchor weight are chosen again after its codes,
    which lowers the error of its scores"""
    share_prefixes: bool = True
    """Whether decodes that begin with the same pages read them once for all"""
    prefill_bits: Annotated[PrefillBits, _Whole] = 8
    """With 8, a long prefill on Hopper multiplies distant keys in INT8, and their values in FP8"""
    sparse_share: Literal["off"] | _Share = "off"
    """The share of a request's cached pages that a query reads, selected by summaries that the pages then carry"""
    dense_below: Annotated[int, Field(title=f"a whole number from 0 to {1 << 30}", ge=0, le=1 << 30)] = DENSE_BELOW
    """With `sparse_share`: a request reads at least this many cached tokens, and so all of fewer"""
    repair_share: Literal["off"] | _Share = "off"
    """The share of a request's tiles that a decode repairs, from residuals that the pages then carry"""
    residual_planes: ResidualPlanes = "keys"
    """With `repair_share`: whether pages keep the residuals of keys alone, or of values too"""
    native_prefill: bool = False
    """Whether both of a prefill's products run on FP4 operands"""
    native_repair: Annotated[float, Field(title="a number from 0 to 1", ge=0, le=1)] = NATIVE_REPAIR
    """With `native_prefill`: the share of tiles whose products are repaired"""
    native_terms: Annotated[Literal[4, 3, 2], _Whole] = NATIVE_TERMS
    """With `native_prefill`: how many terms a repaired product has"""
    dequantize_fused_a: bool = False
    """For an MLA model: whether a fused Q/KV down-projection in FP8 is turned into 16 bits as it loads,
    so that our GEMM runs it"""

    @field_validator("*", mode="wrap")
    @classmethod
    def _explain(cls, value: object, validate: Any, option: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise _refusal(str(option.field_name), value) from None

    @field_validator("repair_share", "native_prefill")
    @classmethod
    def _refuse_with_sparsity(cls, value: object, option: ValidationInfo) -> object:
        if cls is Options and value not in ("off", False) and option.data.get("sparse_share", "off") != "off":
            raise ValueError(
                f"{OPTIONS_KEY} options sparse_share and {option.field_name} do not work together; keep one"
            )
        return value

    @classmethod
    def parse(cls, given: object) -> Self:
        """The preset's options, overridden by the others that are given. One error names every fault."""
        if not isinstance(given, Mapping):
            raise ValueError(f"{OPTIONS_KEY} must be a mapping of options, not {_quoted(given)}; {cls._valid_names()}")
        values, faults = _respelled(given)
        try:
            values = _read_preset(values.get("preset", "default")) | values
        except ValueError as error:
            faults.append(str(error))
        return cls._build(values, faults)

    @classmethod
    def _build(cls, values: dict[str, Any], faults: list[str]) -> Self:
        try:
            options = cls(**values)
        except ValidationError as error:
            faults = faults + [
                str(fault["ctx"]["error"])
                if fault["type"] == "value_error"
                else f"unknown {OPTIONS_KEY} option {_quoted(fault['loc'][0])}; {cls._valid_names()}"
                for fault in error.errors()
            ]
        if faults:
            raise ValueError(". ".join(dict.fromkeys(faults)))
        return options

    @property
    def goes_beyond_dense(self) -> bool:
        return self.sparse_share != "off" or self.repair_share != "off" or self.native_prefill

    @classmethod
    def _valid_names(cls) -> str:
        return f"valid options: {', '.join(cls.__dataclass_fields__)}"

    @property
    def stored_planes(self) -> ResidualPlanes | None:
        """The residuals that pages carry."""
        return None if self.repair_share == "off" else self.residual_planes

    @property
    def calibration_file(self) -> Path | None:
        return None if self.smoothing in valid_values("smoothing") else user_path(self.smoothing)


@dataclass(frozen=True, config=_STRICT)
class _PresetFile(Options):
    """Its options may conflict, since others can override them."""

    version: Annotated[Literal[1], _Whole] = 1
    """In a preset file only: the version of its format"""


def schema() -> dict[str, Any]:
    options, file = (TypeAdapter(form).json_schema() for form in (Options, _PresetFile))
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **file,
        "properties": file["properties"] | options["properties"],  # a subclass loses the descriptions
        "title": "fp4-backend options",
        "description": f"A preset file, or the {OPTIONS_KEY} entry of vLLM's additional_config.",
    }


def valid_values(name: str) -> list[object]:
    """The fixed values that an option takes."""
    return [value for form in _forms(name) for value in form.get("enum", [form["const"]] if "const" in form else [])]


def check_choice(name: str, value: object) -> None:
    try:
        _adapter(name).validator.validate_python(value)
    except ValidationError:
        raise _refusal(name, value) from None


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(_PresetFile, include_extras=True)[name], config=_STRICT)


@cache
def _forms(name: str) -> list[dict[str, Any]]:
    rule = _adapter(name).json_schema()
    return [{"enum": [True, False]}] if rule.get("type") == "boolean" else rule.get("anyOf", [rule])


def _refusal(name: str, value: object) -> ValueError:
    valid = ", ".join([*map(repr, valid_values(name)), *(form["title"] for form in _forms(name) if "title" in form)])
    return ValueError(f"{OPTIONS_KEY} option {name}={_quoted(value)} is not supported; valid values: {valid}")


def _respelled(given: Mapping[Any, object]) -> tuple[dict[str, Any], list[str]]:
    """The options as we write them, and a fault for each that is there twice."""
    names = [str(name).lower() for name in given]
    values = {name: _respelled_value(name, value) for name, value in zip(names, given.values(), strict=True)}
    return values, [f"{OPTIONS_KEY} option {name} is given twice; keep one" for name in values if names.count(name) > 1]


def _respelled_value(name: str, value: object) -> object:
    """Fixed values come in any letter case. YAML turns a bare `off` into False, and a dotted flag leaves it a word."""
    if isinstance(value, str | bool) and name in Options.__dataclass_fields__:
        word = str(value).lower()
        for choice in valid_values(name):
            if isinstance(choice, str | bool) and _meaning(str(choice).lower()) == _meaning(word):
                return choice
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _meaning(word: str) -> str | bool:
    return _SWITCHES.get(word, word)


def _read_preset(preset: Any) -> dict[str, Any]:
    check_choice("preset", preset)
    built_in = preset in valid_values("preset")
    path = PRESETS_FOLDER / f"{preset}.toml" if built_in else user_path(preset)
    try:
        values, faults = _respelled(_read_toml(path))
        values.pop("sparse_pass", None)  # stored files may choose between passes that gave the same result
        file = _PresetFile._build(values, faults)
        if file.preset not in valid_values("preset"):
            raise ValueError(f"a file can start from a built-in preset only, not from {_quoted(file.preset)}")
    except ValueError as error:
        raise ValueError(f"cannot use the preset {str(path)!r}: {error}") from None
    values = {name: value for name, value in values.items() if name not in ("preset", "version")}
    if file.calibration_file:
        values["smoothing"] = str(path.parent / file.calibration_file)
    return values if built_in else _read_preset(file.preset) | values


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


def check_file(path: Path, max_bytes: int | None = None) -> None:
    """Before a file that the user names is opened: a pipe would wait for ever, and a device may never end."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise ValueError("it is a folder" if stat.S_ISDIR(found.st_mode) else "it is a pipe or a device")
    if max_bytes and found.st_size > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB")


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which can be written but not replaced."""
    return path.is_fifo() or path.is_char_device()


def replace_file(path: Path, content: bytes) -> None:
    """Readers find the old file or the new one, whole, also after a failed write. Links and permissions stay."""
    if is_stream(path):
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def cpu_mode_requested() -> bool:
    value = os.environ.get(CPU_MODE_VARIABLE, "")
    if (requested := (_SWITCHES | {"1": True, "0": False, "": False}).get(value.strip().lower())) is None:
        raise ValueError(f"{CPU_MODE_VARIABLE}={value!r} is not understood; set it to 1 or 0")
    return requested


if __name__ == "__main__":
    print(json.dumps(schema(), indent=2))
