"""What the whole-engine scripts share: the backends to compare, one process for each, and samples of a text."""

import argparse
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from fp4_backend.bench.backends import BACKENDS
from fp4_backend.integrations.vllm.processes import run_in_processes

__all__ = ["BACKENDS", "measure_each", "read_samples"]

Result = TypeVar("Result")


def measure_each(measure: Callable[[str], Result], backends: list[str], *, together: bool) -> dict[str, Result]:
    """Call `measure` for each backend in a fresh process, whose engine it can step by hand."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    jobs = {backend: partial(measure, backend) for backend in backends}
    results = {}
    with closing(run_in_processes(jobs, together=together, remedy="ask for less work")) as outcomes:
        for backend, outcome in outcomes:
            if isinstance(outcome, ValueError):
                raise outcome
            results[backend] = outcome
    return {backend: results[backend] for backend in backends}


def read_samples(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[list[int]]:
    """The start of `text` in the tokens of `model`, as `samples` of `length`."""
    from transformers import AutoTokenizer

    wanted = arguments.samples * arguments.length
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text, truncation=True, max_length=wanted).input_ids
    if len(tokens) < wanted:
        parser.error(f"the text has {len(tokens)} tokens, and {wanted} are needed; pass fewer --samples")
    return [tokens[first : first + arguments.length] for first in range(0, wanted, arguments.length)]
