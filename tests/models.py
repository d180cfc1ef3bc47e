"""The real model that tests use, and prompts whose answers lie only in the prompt."""

import os
import random
import subprocess
import sys

import torch

MODEL = os.environ.get("FP4_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
HAS_GPU = torch.cuda.is_available()

_SUBJECTS = ["The baker", "A neighbour", "The old sailor", "Our teacher", "The gardener", "A young painter"]
_DEEDS = ["walked to", "talked about", "drew a picture of", "rested beside", "wrote a poem about", "cycled past"]
_PLACES = ["the river", "the market", "the quiet harbour", "the orchard", "the stone bridge", "the library"]


def engine_environment(**extra):
    """For a child process, which must set up the interpreter by itself, as a user's would."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return {**environment, "FP4_BACKEND_CPU": "0" if HAS_GPU else "1", "VLLM_NO_USAGE_STATS": "1", **extra}


def run_command(*arguments, **environment):
    """`fp4-backend`, left to find out by itself whether there is a GPU."""
    environment = engine_environment(**environment)
    del environment["FP4_BACKEND_CPU"]
    command = [sys.executable, "-m", "fp4_backend", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def filler(sentences, seed=0):
    """About nine tokens a sentence."""
    rng = random.Random(seed)
    return " ".join(f"{rng.choice(_SUBJECTS)} {rng.choice(_DEEDS)} {rng.choice(_PLACES)}." for _ in range(sentences))


def buried_fact(code, sentences):
    """A prompt that goes on with `code` only if the model can read its beginning."""
    return f"The secret code of the vault is {code}. {filler(sentences)} As stated, the secret code of the vault is"
