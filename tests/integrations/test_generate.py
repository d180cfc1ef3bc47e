"""`fp4-backend generate`, in a process of its own."""

import subprocess
import sys

import pytest
from transformers import AutoTokenizer, BloomConfig, BloomForCausalLM

from tests.models import HAS_GPU, MODEL, engine_environment, run_command

pytestmark = pytest.mark.engine


def test_generate_prints_only_the_answer_and_says_where_it_runs():
    process = run_command("generate", "What is the capital of France?", "--model", MODEL)
    assert (process.returncode, process.stdout) == (0, "The capital of France is Paris.\n"), process.stderr
    assert ("using the slow CPU mode" in process.stderr) != HAS_GPU


def test_generate_refuses_an_unsupported_model_at_start_up(tmp_path):
    BloomForCausalLM(BloomConfig(vocab_size=64, hidden_size=640, n_layer=1, n_head=1)).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    process = run_command("generate", "Hello", "--model", str(tmp_path))
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("fp4-backend: ")
    assert "FP4_STREAM does not support head size 640" in process.stderr.splitlines()[-1]


# In one process, which spares importing vLLM again. Starting an engine is what would reset the loggers.
_DOCTOR_THEN_GENERATE = """
import logging, sys
from fp4_backend.cli import main

assert main(["doctor"]) == 0
status = main(["generate", "word " * 9000, "--model", sys.argv[1]])
logging.getLogger("vllm.fp4_backend").warning("a warning of ours")
logging.getLogger("vllm.fp4_backend").info("a remark of ours")
logging.getLogger("vllm.engine").warning("a warning of vLLM's")
logging.getLogger("vllm.engine").error("an error of vLLM's")
sys.exit(status)
"""


def test_where_doctor_passes_generate_explains_a_long_prompt_and_shows_our_warnings():
    command = [sys.executable, "-c", _DOCTOR_THEN_GENERATE, MODEL]
    process = subprocess.run(command, env=engine_environment(), capture_output=True, text=True)
    assert (process.returncode, process.stdout.splitlines()[-1]) == (1, "Nothing to fix."), process.stderr
    _, refusal = process.stderr.split("fp4-backend: ")
    assert refusal.startswith("This model's maximum context length is 8192")
    assert refusal.splitlines()[1:3] == ["a warning of ours", "an error of vLLM's"]
