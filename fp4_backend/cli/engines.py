"""Which engine a command is about."""

import argparse
from importlib.util import find_spec

VLLM, SGLANG = "vllm", "sglang"


def add_choice(parser: argparse.ArgumentParser) -> None:
    """The two pin different releases of torch, so an environment seldom has both."""
    installed = SGLANG if find_spec(SGLANG) and not find_spec(VLLM) else VLLM
    meaning = "default: the one that is installed, or else vllm"
    parser.add_argument("--engine", type=str.lower, choices=[VLLM, SGLANG], default=installed, help=meaning)
