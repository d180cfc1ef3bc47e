"""Keeping the secrets among an engine's arguments out of reports and messages."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "hidden"
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authoriz|authentic|cookie|signature"
    r"|\b(o?auth|bearer|creds|headers|jwt|pat|pwd|sas|sig)\b|\bpass$"
)
_KEY_OR_TOKEN = re.compile(r"(key|token)s?\b")
_HARMLESS = re.compile(
    r"\b(audio|batched|bos|eos|image|mask|pad|per|ring|special|speculative|stop|unk|video) tokens?"
    r"|refit keys|sparse pass"
)
_USER_IN_URL = re.compile(r"(?<=://)(?:[^/\s]*:\S*|[^/\s]+)(?=@)")
# In a query, a connection string, a command line, a header or JSON.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=([\w-]+(?=["']?\s*[=:])|--[\w-]+(?=\s))["']?\s*[=:]?\s*"""
    r"""(?:"([^"]+)"|'([^']+)'|(?:Bearer |Basic )?([^\s"'&;,]+)))"""
)
_LONG_SECRET = 8  # a shorter one counts only as a whole word


class Redactor:
    def __init__(self, engine_arguments: Mapping[str, Any], model: str = "") -> None:
        self._secrets: set[str] = set(_secrets_within(model))
        self._arguments = self._without_named(dict(engine_arguments), ())
        spellings = {spelling for secret in self._secrets for spelling in _spellings(secret) if spelling.strip()}
        patterns = (
            re.escape(text) if len(text) >= _LONG_SECRET else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
            for text in sorted(spellings, key=len, reverse=True)
        )
        self._pattern = re.compile("|".join([_USER_IN_URL.pattern, *patterns]))

    @property
    def arguments(self) -> dict[str, Any]:
        return self.hide(self._arguments)

    def hide(self, data: Any) -> Any:
        """In a text, or in the texts of mappings and lists."""
        if isinstance(data, dict):
            return {_USER_IN_URL.sub(HIDDEN, name): self.hide(value) for name, value in data.items()}
        if isinstance(data, list):
            return [*map(self.hide, data)]
        return self._pattern.sub(HIDDEN, data) if isinstance(data, str) else data

    def _without_named(self, value: Any, names: tuple[str, ...]) -> Any:
        """Collects the secrets as it goes. `names` are those under which the value stands."""
        if isinstance(value, dict):
            self._secrets.update(*map(_secrets_within, value))
            # As in {"name": "HF_TOKEN", "value": ...}.
            labels = {"value": (str(value.get("name")),)}
            return {key: self._without_named(item, (*names, key, *labels.get(key, ()))) for key, item in value.items()}
        if isinstance(value, list):
            # As in ["--api-key", ...] and ["Authorization", ...].
            before = [str(item) if len(value) == 2 or str(item).startswith("-") else "" for item in value]
            return [self._without_named(item, (*names, name)) for item, name in zip(value, ["", *before], strict=False)]
        if value in (None, "") or isinstance(value, bool):
            return value
        self._secrets.update(_secrets_within(str(value)))
        if not any(_is_secret(name, value) for name in names):
            return value
        self._secrets.update([str(value), str(value).removeprefix("Bearer ").removeprefix("Basic ")])
        return HIDDEN


def _is_secret(name: str, value: object) -> bool:
    words = _HARMLESS.sub("", _WORD_START.sub(" ", name).lower()).strip()
    if _SECRET_NAME.search(words):
        return True
    # A number is a count, as in num_key_value_heads, unless it is itself the key.
    return bool(_KEY_OR_TOKEN.search(words)) if isinstance(value, str) else words.endswith(("key", "token"))


def _secrets_within(text: str) -> Iterator[str]:
    for user in _USER_IN_URL.findall(text):
        yield user.partition(":")[2] or user
    for name, *forms in _ASSIGNMENT.findall(text):
        if _is_secret(name, value := "".join(forms)):
            yield value


def _spellings(secret: str) -> set[str]:
    """As errors quote it."""
    quoted = {repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace"), unquote(secret)}
    return {secret, *quoted, " ".join(secret.split())}
