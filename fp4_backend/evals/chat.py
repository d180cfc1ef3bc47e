"""A conversation as the model's tokens, through its chat template, with nothing lost.

Templates drop or reject what they do not know. So a marked copy goes through first, and the conversation is put
in ever simpler forms until every mark comes out.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, product, takewhile
from operator import eq
from typing import Any, NamedTuple

from fp4_backend.evals.traffic import Call, Conversation, Turn, as_json

NO_TEMPLATE = "the model has no chat template that keeps every turn, so the turns were joined as plain text"
_TAG = re.compile(r"(<[^<>\s]+>)")  # templates cut a text at tags, such as </think>
_REASONING_TAG = re.compile(r"</?think(?:ing)?>")
_MARK = re.compile(r"fp4mark\d+x")
_OTHER_REPLY = "Qzx"  # no reply begins so

_Encoder = Callable[[Conversation], list[int]]


class Exchange(NamedTuple):
    prompt: list[int]
    reply: list[int]


def encode_chat(tokenizer: Any, conversation: Conversation) -> tuple[list[int] | str, list[str]]:
    """Its tokens, or plain text where no template takes it; and a note on each change of form."""
    conversation, encode, notes = _fit(tokenizer, conversation)
    return encode(conversation) if encode else _joined(*(turn.content for turn in conversation.turns)), notes


def encode_last_reply(tokenizer: Any, conversation: Conversation) -> tuple[Exchange | None, list[str]]:
    """The assistant's last turn, with its reasoning and calls, and all before it. None if it answers nothing."""
    turns = list(conversation.turns)
    while turns and turns[-1].role != "assistant":
        turns.pop()
    if all(turn.role == "assistant" for turn in turns):
        return None, []
    conversation, encode, notes = _fit(tokenizer, replace(conversation, turns=turns))
    if not encode:
        return None, notes
    # The reply begins where another would differ from it. The generation prompt need not be how a past turn opens.
    tokens, other = encode(conversation), [*conversation.turns[:-1], Turn("assistant", _OTHER_REPLY)]
    start = shared_length(tokens, encode(replace(conversation, turns=other)))
    return Exchange(tokens[:start], tokens[start:]) if 1 < start < len(tokens) else None, notes


def encode_question(tokenizer: Any, text: str) -> list[int]:
    """As a server would, with the template's defaults for its system prompt and for reasoning."""
    turns = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turns, tokenize=True, return_dict=False, add_generation_prompt=True)


def has_template(tokenizer: Any) -> bool:
    with suppress(Exception):  # a template raises what it likes
        return _OTHER_REPLY in tokenizer.decode(encode_question(tokenizer, _OTHER_REPLY))
    return False


def shared_length(first: list[int], second: list[int]) -> int:
    """Of their common beginning."""
    return len(list(takewhile(bool, map(eq, first, second))))


def _fit(tokenizer: Any, conversation: Conversation) -> tuple[Conversation, _Encoder | None, list[str]]:
    """The first form of it that the template keeps whole, how to encode that, and the notes."""
    encode, notes = _find_encoder(tokenizer, conversation), []
    for simplify, note in (
        (_with_reasoning_as_text, "reasoning was written into its turn"),
        (_with_tools_as_text, "tools and their calls were written into the turns"),
        (_with_alternating_roles, "turns were merged into those of the user and the assistant"),
    ):
        if encode is None and (simpler := simplify(conversation)) != conversation:
            conversation, encode = simpler, _find_encoder(tokenizer, simpler)
            notes.append(f"{note}, to suit the chat template")
    return conversation, encode, notes if encode else [NO_TEMPLATE]


def _find_encoder(tokenizer: Any, conversation: Conversation) -> _Encoder | None:
    marked, marks = _marked(conversation)
    # Some templates read only lists of parts, and Mistral's take a final answer only as one to go on with.
    for in_parts, goes_on in product((False, True), repeat=2):
        encode = partial(_apply, tokenizer, in_parts=in_parts, goes_on=goes_on)
        with suppress(Exception):  # a template raises what it likes
            if marks <= set(_MARK.findall(tokenizer.decode(encode(marked)))) and encode(conversation):
                return encode
    return None


def _apply(tokenizer: Any, conversation: Conversation, in_parts: bool, goes_on: bool) -> list[int]:
    return tokenizer.apply_chat_template(
        [_message(turn, in_parts) for turn in conversation.turns],
        tools=[{"type": "function", "function": tool} for tool in conversation.tools] or None,
        tokenize=True,
        return_dict=False,
        add_generation_prompt=False,
        continue_final_message=goes_on,
    )


def _message(turn: Turn, in_parts: bool) -> dict[str, Any]:
    content = [{"type": "text", "text": turn.content}] if in_parts else turn.content
    message: dict[str, Any] = {"role": turn.role, "content": content, **turn.labels}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), turn.reasoning)
    if turn.calls:
        message["tool_calls"] = [{"id": call.id, "type": "function", "function": _shown(call)} for call in turn.calls]
    return message


def _shown(call: Call) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def _marked(conversation: Conversation) -> tuple[Conversation, set[str]]:
    """A copy with a mark of its own on each piece of text, and those marks."""
    marks: set[str] = set()

    def mark(text: object = "") -> str:
        marks.add(new := f"fp4mark{len(marks)}x")
        return f"{new}{text}"

    def mark_pieces(text: str) -> str:
        pieces = enumerate(_TAG.split(text))
        return "".join(piece if index % 2 or not piece.strip() else mark(piece) for index, piece in pieces)

    def mark_call(call: Call) -> Call:
        arguments = call.arguments | {"marked": mark()} if isinstance(call.arguments, dict) else mark(call.arguments)
        return Call(mark(call.name), arguments, call.id)

    def mark_turn(turn: Turn) -> Turn:
        calls = tuple(map(mark_call, turn.calls))
        return Turn(turn.role, mark_pieces(turn.content), mark_pieces(turn.reasoning), calls, turn.labels)

    tools = [tool | {"name": mark(tool.get("name", ""))} for tool in conversation.tools]
    return Conversation([*map(mark_turn, conversation.turns)], tools), marks


def _with_reasoning_as_text(conversation: Conversation) -> Conversation:
    """Without its tags, by which a template would find and drop it again."""
    turns = [
        replace(turn, content=_REASONING_TAG.sub("\n", _joined(turn.reasoning, turn.content)), reasoning="")
        if turn.reasoning or turn.role == "assistant"
        else turn
        for turn in conversation.turns
    ]
    return replace(conversation, turns=turns)


def _with_tools_as_text(conversation: Conversation) -> Conversation:
    turns = [
        replace(turn, content=_joined(turn.content, *(as_json(_shown(call)) for call in turn.calls)), calls=())
        for turn in conversation.turns
    ]
    if conversation.tools:
        system = turns.pop(0).content if turns[0].role == "system" else ""
        turns.insert(0, Turn("system", _joined(system, *map(as_json, conversation.tools))))
    return Conversation(turns)


def _with_alternating_roles(conversation: Conversation) -> Conversation:
    runs = groupby(conversation.turns, lambda turn: "assistant" if turn.role == "assistant" else "user")
    turns = [Turn(role, _joined(*(turn.content for turn in run))) for role, run in runs]
    return Conversation(turns if turns[0].role == "user" else [Turn("user", ""), *turns])


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))
