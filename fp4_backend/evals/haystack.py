"""Documents for the look-up task: codes hidden in prose, among look-alikes, and asked for at the end."""

import random
from dataclasses import dataclass
from itertools import product
from typing import Any

from fp4_backend.evals.settings import MAX_LOOKUP_KEYS
from fp4_backend.options import RING_DEPTHS

MIN_LENGTH = 256
_TOKENS_PER_KEY = 80
_GAP = RING_DEPTHS[-1]  # prose before the questions, so that no code is still in the ring
_ADJECTIVES = "red green blue black white silver golden quiet hidden ancient northern little".split()  # noqa: SIM905
_NOUNS = "harbor tower garden bridge castle forest market library river island temple valley".split()  # noqa: SIM905


@dataclass(frozen=True)
class Question:
    depth: float  # where its fact lies: 0 is the start of the context, and 1 the end
    positions: list[int]  # of the answer's tokens


@dataclass(frozen=True)
class Haystack:
    tokens: list[int]
    context_length: int  # the questions follow, each with its right answer
    questions: list[Question]


@dataclass(frozen=True)
class _Fact:
    tokens: list[int]
    answer: list[int]  # the indices of the tokens that spell the code


def make_haystack(
    tokenizer: Any,
    opening: list[int],
    prose: list[int],
    length: int,
    rng: random.Random,
    *,
    most_keys: int = MAX_LOOKUP_KEYS,
    look_alikes: bool = True,
) -> Haystack:
    """Exactly `length` tokens, starting with `opening`. A key's look-alike is a distractor that shares its noun."""
    count = min(most_keys, length // _TOKENS_PER_KEY)
    pairs = list(product(_NOUNS, zip(_ADJECTIVES[::2], _ADJECTIVES[1::2], strict=True)))
    keys, distractors = [], []
    for noun, adjectives in rng.sample(pairs, count):
        key, distractor = (_make_fact(tokenizer, f"{adjective} {noun}", rng) for adjective in rng.sample(adjectives, 2))
        keys.append(key)
        if look_alikes:
            distractors.append(distractor)

    room = length - len(opening) - _GAP - sum(len(fact.tokens) for fact in 2 * keys + distractors)
    if room < 0:
        raise ValueError(f"this tokenizer needs more than {length} tokens for a look-up; raise --lookup-lengths")
    first = rng.randrange(len(prose))
    filler = [prose[(first + offset) % len(prose)] for offset in range(room + _GAP)]
    # One key falls in each equal part of the prose.
    places = [(index + rng.random()) / count for index in range(count)] + [rng.random() for _ in distractors]

    tokens, used, starts = list(opening), 0, {}
    for index in sorted(range(len(places)), key=places.__getitem__):
        cut = int(places[index] * room)
        tokens += filler[used:cut]
        used, starts[index] = cut, len(tokens)
        tokens += (keys + distractors)[index].tokens
    tokens += filler[used:]

    context_length, questions = len(tokens), []
    for index in rng.sample(range(count), count):
        positions = [len(tokens) + offset for offset in keys[index].answer]
        questions.append(Question(starts[index] / (context_length - _GAP), positions))
        tokens += keys[index].tokens
    return Haystack(tokens, context_length, questions)


def _make_fact(tokenizer: Any, key: str, rng: random.Random) -> _Fact:
    stem = f"\nThe code of the {key} is"
    lead, tokens = (
        tokenizer.encode(text, add_special_tokens=False) for text in (stem, f"{stem} {rng.randrange(10**4, 10**5)}.")
    )
    after_stem = [index for index in range(len(tokens)) if tokens[: index + 1] != lead[: index + 1]]
    return _Fact(tokens, [index for index in after_stem if any(map(str.isdigit, tokenizer.decode([tokens[index]])))])
