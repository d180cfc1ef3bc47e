"""What a workload is, and reading workloads from TOML. Light, since --help reads them."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from fp4_backend.options import check_file, user_path

BUILT_IN = Path(__file__).with_name("workloads.toml")
_MAX_FILE_BYTES = 1 << 20

_Count = Annotated[int, Field(gt=0)]
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Workload(BaseModel):
    """Its load is given by `rates`, `clients` or `fill`."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    prompt: _Count  # a request's new tokens, on average
    reply: _Count
    spread: Annotated[float, Field(ge=0, lt=1)] = 0.5  # how far both vary, as a share
    history: Annotated[int, Field(ge=0)] = 0  # cached tokens before the prompt
    histories: _Count | None = None  # how many differ, if not one for each client
    samples: _Count = 1  # requests in a row that have the same prompt, and then sample their replies
    rates: list[_Amount] = []  # arrivals a second, whatever the server does
    clients: _Count | None = None  # each sends a request when its last one has ended
    fill: _Amount | None = None  # as many clients as need this multiple of what a 16-bit cache holds
    request_seconds: _Amount | None = None  # nominal, so that every backend gets as many requests
    engine_args: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_load(self) -> Self:
        if sum(map(bool, (self.rates, self.clients, self.fill))) != 1:
            raise ValueError("give one of rates, clients and fill")
        if bool(self.rates) == bool(self.request_seconds):
            raise ValueError("give request_seconds with clients or fill, and not with rates")
        if self.histories and not self.history:
            raise ValueError("histories would go unused without history")
        if self.rates and self.history and not self.histories:
            raise ValueError("with rates, give the number of histories")
        return self

    def bounds(self, mean: int) -> tuple[int, int]:
        """Of the prompt or the reply."""
        margin = int(mean * self.spread)
        return mean - margin, mean + margin

    @property
    def longest(self) -> int:
        return self.history + self.bounds(self.prompt)[1] + self.bounds(self.reply)[1]


def choose(words: Sequence[str], rates: Sequence[float] | None = None) -> dict[str, Workload]:
    """Each word names a built-in workload or a file of them. `rates` replace those of the workloads that have any."""
    built_in, chosen = read(BUILT_IN), dict[str, Workload]()
    for word in dict.fromkeys(words or built_in):
        if word.lower().endswith(".toml"):
            found = read(user_path(word))
        elif word.lower() in built_in:
            found = {word.lower(): built_in[word.lower()]}
        else:
            raise ValueError(f"there is no workload {word!r}; name a .toml file, or one of {', '.join(built_in)}")
        if twice := found.keys() & chosen.keys():
            raise ValueError(f"two workloads are named {min(twice)!r}; rename one")
        chosen |= found
    if not rates:
        return chosen
    if not (paced := [name for name, workload in chosen.items() if workload.rates]):
        raise ValueError("--rates would go unused; add chat to --workloads")
    return chosen | {name: chosen[name].model_copy(update={"rates": list(rates)}) for name in paced}


def read(path: Path) -> dict[str, Workload]:
    try:
        check_file(path, _MAX_FILE_BYTES)
        if not (tables := tomllib.loads(path.read_text(encoding="utf-8-sig"))):
            raise ValueError("it is empty")
        return TypeAdapter(dict[str, Workload]).validate_python(tables)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        cause = ", and ".join(faults).replace("Value error, ", "")
    except (OSError, ValueError, RecursionError) as error:
        cause = str(getattr(error, "strerror", error))
    raise ValueError(f"cannot use the workloads in {str(path)!r}: {cause}; write them as in {BUILT_IN}")
