"""A logged record as plain text or as a conversation, with a note on whatever it holds beyond that."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fp4_backend.evals.inputs import check_encodable, given_fields

_REQUESTS = ("request", "body")
_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "input")
_SYSTEM = ("system", "instructions")
_TOOLS = ("tools", "functions")
_ANSWERS = ("response", "completion", "output", "choices")
_ENVELOPES = ("body", "message", "messages", *_ANSWERS)
FIELDS = (*_REQUESTS, *_TURNS, *_PROMPTS, *_SYSTEM, *_TOOLS, *_ANSWERS, "text", "url", "error")

_SPEAKERS, _CONTENTS = ("role", "from"), ("content", "value", "text")
_ROLES = {"human": "user", "developer": "system", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant")
# No model reads these, so leaving them out needs no note.
_METADATA = {"id", "model", "object", "type", "method", "url", "headers", "timestamp", "created"}
_METADATA |= {"stop", "tool_choice", "finish_reason", "stop_reason", "logprobs", "system_fingerprint", "service_tier"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any  # a mapping, unless the model wrote something else
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)  # its `name` and `tool_call_id`


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)  # the definitions of functions


def read_record(place: str, record: dict[str, Any]) -> tuple[str | Conversation, list[str]]:
    reader = _Reader()
    try:
        document = reader.read(record)
    except ValueError as error:
        raise ValueError(f"{place} {error}") from None
    except RecursionError:
        raise ValueError(f"{place} is too deeply nested; give the request and its response") from None
    return document, list(dict.fromkeys(reader.notes))


class _Reader:
    """It takes each field that it understands out of its object, so what remains there was not read."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.tools: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.is_chat = True  # the completions API applies no template

    def read(self, record: dict[str, Any]) -> str | Conversation:
        with self._fields(record) as fields:
            if "text" in fields and not fields.keys() & {*_TURNS, *_REQUESTS}:
                self.is_chat = False
                self._add(fields.pop("text"), "user")
            else:
                self._request(fields)
            self._answers(fields)
        if record.keys().isdisjoint({*FIELDS} - {"url"}):
            raise ValueError(
                f'needs text in "text", "messages", "conversations", "prompt", "body" or "response", and has '
                f"{json.dumps(list(record)[:20])}; rename the field that holds it"
            )
        if not self.turns:
            self.notes.append("no text was found")
        elif self.is_chat or self.tools or any(turn.calls or turn.reasoning for turn in self.turns):
            return Conversation(self.turns, self.tools)
        return "\n".join(turn.content for turn in self.turns)

    @contextmanager
    def _fields(self, given: Any) -> Iterator[dict[str, Any]]:
        if not isinstance(given, dict):
            raise ValueError(f"has {as_json(given)[:80]} in place of a tool call; give an object")
        yield (fields := given_fields(given))
        unread = [name for name in fields if name not in _METADATA and not name.endswith("_id")]
        self.notes += [f"the field {name[:80]!r} was not read" for name in unread if _holds_text(fields[name])]

    def _request(self, fields: dict[str, Any]) -> None:
        if str(fields.get("url")).endswith("/v1/completions"):
            self.is_chat = False
        for system in _take(fields, _SYSTEM):
            self._keep(Turn("system", self._text(system)))
        for tools in map(_decoded, _take(fields, _TOOLS)):
            self.tools += map(_definition, _listed(tools))
        for request in _take(fields, _REQUESTS):
            if isinstance(nested := _decoded(request), dict):
                with self._fields(nested) as inner:
                    self._request(inner)
                    self._answers(inner)
            else:
                self._add(nested, "user")
        # Beside the turns, a prompt is a copy of the first.
        for turns in [*map(_decoded, _take(fields, _TURNS))] or _take(fields, _PROMPTS):
            self._add(turns, "user")

    def _answers(self, fields: dict[str, Any]) -> None:
        for answer in _take(fields, _ANSWERS):
            self._add(answer, "assistant")

    def _add(self, given: Any, role: str) -> None:
        """Text, a turn, a response around some, or a list of these. `role` is that of turns which name none."""
        if isinstance(nested := _decoded(given), dict) and "choices" in nested:  # other JSON is what a model wrote
            given = nested
        if isinstance(given, list) and any(isinstance(item, int) for item in given):
            self.notes.append("token ids were left out")
        elif isinstance(given, list):
            for item in given:
                self._add(item, role)
        elif not isinstance(given, dict):
            self._keep(Turn(role, self._text(given)))
        else:
            with self._fields(given) as fields:
                if "text" in fields and "finish_reason" in fields:
                    self.is_chat = False
                if fields.keys().isdisjoint(_SPEAKERS) and (inner := _take(fields, _ENVELOPES)):
                    self._add(inner, role)
                else:
                    self._keep(self._turn(fields, role))

    def _keep(self, turn: Turn) -> None:
        if turn.content.strip() or turn.reasoning or turn.calls or turn.role == "tool":
            self.turns.append(turn)

    def _turn(self, fields: dict[str, Any], role: str) -> Turn:
        role = next((str(name).strip().lower() for name in _take(fields, _SPEAKERS)), role)
        content = self._text(_take(fields, (*_CONTENTS, "refusal")))
        # Servers send the same reasoning under two names.
        reasoning = dict.fromkeys(map(self._text, _take(fields, ("reasoning", "reasoning_content", "thinking"))))
        calls = [call for given in _take(fields, ("tool_calls", "function_call")) for call in _listed(_decoded(given))]
        labels: dict[str, str] = {name: str(fields.pop(name)) for name in ("name", "tool_call_id") if name in fields}
        return Turn(_ROLES.get(role, role), content, "\n".join(reasoning), tuple(map(self._call, calls)), labels)

    def _text(self, content: Any) -> str:
        if isinstance(content, list):
            return "\n".join(filter(None, map(self._text, content)))
        if not isinstance(content, dict):
            return content if isinstance(content, str) else "" if content is None else as_json(content)
        if not isinstance(kind := content.get("type"), str):  # such as a tool's result
            return as_json(content)
        if not any(content.get(name) is not None for name in ("text", "refusal", "thinking", "content")):
            self.notes.append(f"parts of type {kind[:80]!r} were left out")
            return ""
        with self._fields(content) as fields:
            return self._text(_take(fields, ("text", "refusal", "thinking", "content")))

    def _call(self, given: Any) -> Call:
        with self._fields(given) as call, self._fields(call.pop("function", {})) as function:
            name, arguments = (function.pop(part, None) or call.pop(part, None) for part in ("name", "arguments"))
            return Call(str(name or ""), _decoded(arguments or {}), call.get("id"))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
    return [value for name in names if (value := fields.pop(name, None)) is not None]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _decoded(value: Any) -> Any:
    """Logs and tables often keep an object or a list as a string of JSON."""
    try:
        decoded = check_encodable(json.loads(value))
    except (TypeError, ValueError, RecursionError):
        return value
    return decoded if isinstance(decoded, dict | list) else value


def _definition(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict):
        return {"name": str(tool)}
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return value is ... or (isinstance(value, str | bytes) and bool(value.strip()))
