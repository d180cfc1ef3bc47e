"""What the whole-engine scripts share: the backends to compare, one process for each, and samples of a text."""

import argparse
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from fp4_backend.bench.serve.backends import BACKENDS
from fp4_backend.cli.arguments import parsed_by, positive
from fp4_backend.evals.inputs import read_text
from fp4_backend.integrations.vllm.tools.processes import run_in_processes

__all__ = ["BACKENDS", "measure_each", "parse_samples"]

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


def parse_samples(description: str | None, *, samples: int, length: int) -> tuple[str, list[list[int]]]:
    """From the command line, with these default sizes: a model, and the start of a text in its tokens."""
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=parsed_by(read_text), help="a text file, such as WikiText-2's validation split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=positive, default=samples)
    parser.add_argument("--length", type=positive, default=length)
    arguments = parser.parse_args()
    wanted = arguments.samples * arguments.length
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text, truncation=True, max_length=wanted).input_ids
    if len(tokens) < wanted:
        parser.error(f"the text has {len(tokens)} tokens, and {wanted} are needed; pass fewer --samples")
    starts = range(0, wanted, arguments.length)
    return arguments.model, [tokens[start : start + arguments.length] for start in starts]
