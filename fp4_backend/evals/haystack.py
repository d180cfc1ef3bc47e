"""A look-up's document: facts spread through prose or through more of their kind, and questions for its end."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from random import Random
from typing import Any

from fp4_backend.evals.chat import shared_length
from fp4_backend.evals.facts import KINDS, Entry, Kind
from fp4_backend.evals.settings import LOOKUP_KEYS
from fp4_backend.options import RING_DEPTHS

MIN_LENGTH = 256
_GAP = RING_DEPTHS[-1]  # filler before the questions, so that no fact is still in the ring or outside a full page
_LEAST_FACT_TOKENS = 8


@dataclass(frozen=True)
class Question:
    depth: float  # where its first fact lies: 0 is the start of the context, and 1 the end
    tokens: list[int]  # with the right answer
    stem: int  # the tokens before that answer
    answer: list[int]  # the indices of those that spell it, without spaces and punctuation


@dataclass(frozen=True)
class Haystack:
    context: list[int]
    questions: list[Question]

    @property
    def tokens(self) -> list[int]:
        return self.context + [token for question in self.questions for token in question.tokens]


def make_haystack(
    tokenizer: Any,
    opening: list[int],
    prose: list[int],
    length: int,
    rng: Random,
    kind: Kind = KINDS["lookup"],
    *,
    most_keys: int = LOOKUP_KEYS,
    look_alikes: bool = True,
) -> Haystack:
    """Exactly `length` tokens with all of its questions, starting with `opening`."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    count = min(most_keys, length // kind.tokens_per_question)
    entries = kind.draw(rng, count if kind.in_prose else count + length // _LEAST_FACT_TOKENS)
    asked = list(islice(entries, count))
    facts = [[*map(encode, [*entry.facts, *(entry.look_alikes if look_alikes else ())])] for entry in asked]
    questions = [encode("".join(entry.question)) for entry in asked]

    room = length - len(opening) - _GAP - sum(map(len, questions)) - sum(len(fact) for own in facts for fact in own)
    if room < 0:
        raise ValueError(f"this tokenizer needs more than {length} tokens for a look-up; raise --lookup-lengths")
    filler, breaks = _prose(prose, room + _GAP, rng) if kind.in_prose else _more_facts(entries, room + _GAP, encode)
    # One question has a fact in each equal part of the filler.
    parts = [(index + rng.random()) / count for index in range(count)]
    places = []
    for index, (entry, own) in enumerate(zip(asked, facts, strict=True)):
        drawn = [parts[index], *(rng.random() for _ in own[1:])]
        drawn[: len(entry.facts)] = sorted(drawn[: len(entry.facts)])
        places += [(place, index, number) for number, place in enumerate(drawn)]

    context, used, starts = list(opening), 0, {}
    for place, index, number in sorted(places):
        cut = breaks[bisect_right(breaks, place * room) - 1]
        context += filler[used:cut]
        used, starts[index, number] = cut, len(context)
        context += facts[index][number]
    context += filler[used:]

    def ask(index: int) -> Question:
        depth, tokens = starts[index, 0] / (len(context) - _GAP), questions[index]
        ends = [shared_length(encode(text), tokens) for text in accumulate(asked[index].question)]
        spans = [at for start, stop in zip(ends[::2], ends[1::2], strict=False) for at in range(start, stop)]
        answer = [at for at in spans if any(map(str.isalnum, tokenizer.decode([tokens[at]])))]
        return Question(depth, tokens, ends[0], answer)

    return Haystack(context, [*map(ask, rng.sample(range(count), count))])


def _prose(prose: list[int], length: int, rng: Random) -> tuple[list[int], Sequence[int]]:
    """Filler, and where a fact may go in."""
    first = rng.randrange(len(prose))
    return [prose[(first + offset) % len(prose)] for offset in range(length)], range(length)


def _more_facts(
    entries: Iterator[Entry], length: int, encode: Callable[[str], list[int]]
) -> tuple[list[int], Sequence[int]]:
    """The same. Only the last of these facts is cut short."""
    filler: list[int] = []
    starts = []
    while len(filler) < length:
        starts.append(len(filler))
        filler += encode("".join(next(entries).facts))
    return filler[:length], starts
