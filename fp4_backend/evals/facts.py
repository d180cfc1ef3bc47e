"""The kinds of look-up, after RULER's: the facts that each hides in a document, and what it asks about them."""

import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from random import Random
from uuid import UUID

MAX_QUESTIONS = 64  # in a document; there are 72 pairs of a key and its look-alike
_ADJECTIVES = "red green blue black white silver golden quiet hidden ancient northern little".split()  # noqa: SIM905
_NOUNS = "harbor tower garden bridge castle forest market library river island temple valley".split()  # noqa: SIM905
_CHOICES = "bread rice tea coffee milk honey salt corn fish cheese wine soup".split()  # noqa: SIM905
_PLACES = [f"{adjective} {noun}" for adjective, noun in product(_ADJECTIVES, _NOUNS)]
_CODES = range(10**4, 10**5)
_VOTES = (5, 2, 2)
_CHAIN_VARIABLES, _NAME_LETTERS = 4, 4


@dataclass(frozen=True)
class Entry:
    """One question. It has one right answer, so that replaying that answer tells what greedy decoding would say."""

    facts: Sequence[str]  # in the order in which the document gives them
    question: Sequence[str]  # given text and parts of the answer, in turn
    look_alikes: Sequence[str] = ()


@dataclass(frozen=True)
class Kind:
    title: str
    draw: Callable[[Random, int], Iterator[Entry]]  # that many entries, which differ in what they are asked by
    tokens_per_question: int  # a shorter document gets fewer questions
    in_prose: bool = True  # or among further entries, which are not asked


def _stated(stem: str, answer: object) -> Entry:
    return Entry([f"\n{stem} {answer}."], [f"\n{stem}", f" {answer}", "."])


def _code_of(key: str, rng: Random) -> Entry:
    return _stated(f"The code of the {key} is", rng.choice(_CODES))


def _codes(rng: Random, count: int) -> Iterator[Entry]:
    """A key's look-alike shares its noun."""
    pairs = list(product(_NOUNS, zip(_ADJECTIVES[::2], _ADJECTIVES[1::2], strict=True)))
    for noun, adjectives in rng.sample(pairs, count):
        key, other = (_code_of(f"{adjective} {noun}", rng) for adjective in rng.sample(adjectives, 2))
        yield Entry(key.facts, key.question, other.facts)


def _similar_keys(rng: Random, count: int) -> Iterator[Entry]:
    for index in rng.sample(range(max(90 * len(_PLACES), count)), count):
        number, place = divmod(index, len(_PLACES))
        yield _code_of(f"{_PLACES[place]} {10 + number}", rng)


def _uuids(rng: Random, count: int) -> Iterator[Entry]:
    for _ in range(count):
        key, value = (UUID(int=rng.getrandbits(128), version=4) for _ in range(2))
        yield _stated(f"The value of {key} is", value)


def _several_values(rng: Random, count: int) -> Iterator[Entry]:
    """The question gives all but one, since any order of the four would be right."""
    for place in rng.sample(_PLACES, count):
        codes = rng.sample(_CODES, 4)
        *given, missing = rng.sample(codes, len(codes))
        stem = f"\nThe four codes of the {place} are {', '.join(map(str, given))} and"
        yield Entry([f"\nOne code of the {place} is {code}." for code in codes], [stem, f" {missing}", "."])


def _variables(rng: Random, count: int) -> Iterator[Entry]:
    names: dict[str, None] = {}
    while len(names) < count * _CHAIN_VARIABLES:
        names["".join(rng.choices(string.ascii_uppercase, k=_NAME_LETTERS))] = None
    unused = iter(names)
    for code in rng.sample(_CODES, count):
        chain = [next(unused) for _ in range(_CHAIN_VARIABLES)]
        facts = [f"\nThe value {code} is stored in {chain[0]}."]
        facts += [f"\nVariable {source} is copied to {target}." for source, target in pairwise(chain)]
        question = [f"\nThe value {code} is stored in", f" {chain[0]}"]
        question += [part for name in chain[1:] for part in (", which is copied to", f" {name}")]
        yield Entry(facts, [*question, "."])


def _votes(rng: Random, count: int) -> Iterator[Entry]:
    for place in rng.sample(_PLACES, count):
        choices = rng.sample(_CHOICES, len(_VOTES))
        votes = rng.sample(choices, sum(_VOTES), counts=_VOTES)
        question = [f"\nMost often, the {place} voted for", f" {choices[0]}", "."]
        yield Entry([f"\nOnce, the {place} voted for {choice}." for choice in votes], question)


KINDS = {
    "lookup": Kind("Codes in prose", _codes, 80),
    "keys": Kind("Similar keys", _similar_keys, 130, in_prose=False),
    "uuids": Kind("UUID keys and values", _uuids, 256, in_prose=False),
    "values": Kind("Several values", _several_values, 200),
    "variables": Kind("Variable tracking", _variables, 200),
    "aggregation": Kind("Aggregation", _votes, 200),
}
