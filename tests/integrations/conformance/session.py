"""What every integration is asked to do, in one engine. To add one, write an `Engine` and list it in `ADAPTERS`."""

import random
from importlib import import_module
from typing import Protocol, TypedDict

# Each module has a context manager `start(folder)`, which gives an `Engine`. It runs in the test's process, or in one
# of its own from the fixture that is named here.
ADAPTERS = {"sglang": "sglang_engines", "transformers": None, "vllm": "engines"}
NEW_TOKENS = 10
# Their answers cross the edges of pages, and the first is longer than a step.
PROMPTS = [random.Random(length).choices(range(5, 128), k=length) for length in (186, 60, 1, 121)]


class Answer(TypedDict):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[list[float]]  # [new token, vocabulary]


class Engine(Protocol):
    """Serves a checkpoint with the default options, and prefills in steps of up to 100 tokens."""

    def generate(self, prompts: list[list[int]], samples: int = 1) -> list[Answer]:
        """`NEW_TOKENS` for all prompts together, reusing no earlier call's. Several samples are drawn at random."""

    def go_on(self, prompt: list[int]) -> tuple[Answer, int]:
        """For a prompt that starts with the last call's only one. Also gives how many tokens it found cached."""

    def token_bytes(self) -> float:
        """What a token takes in one KV head of one layer."""

    def load_weights(self, folder: str) -> None:
        """Into the running engine, as a trainer would."""


def run_session(adapter, first, second):
    with import_module(f"{__package__}.{adapter}_adapter").start(str(first)) as engine:
        report = {"batch": engine.generate(PROMPTS), "samples": engine.generate(PROMPTS[1:2], samples=3)}
        (turn,) = report["alone"] = engine.generate(PROMPTS[3:])
        answer, report["reused"] = engine.go_on(turn["prompt"] + turn["tokens"] + PROMPTS[1][:5])
        report |= {"second turn": [answer], "again": engine.generate(PROMPTS[3:]), "bytes": engine.token_bytes()}
        engine.load_weights(str(second))
        return report | {"new weights": engine.generate(PROMPTS[:2])}
