"""`fp4-backend generate`, in a process of its own."""

import pytest
from transformers import AutoTokenizer, BloomConfig, BloomForCausalLM

from tests.models import HAS_GPU, MODEL, run_command

pytestmark = pytest.mark.engine


def test_generate_prints_only_the_answer_and_says_where_it_runs():
    process = run_command("generate", "What is the capital of France?", "--model", MODEL)
    assert (process.returncode, process.stdout) == (0, "The capital of France is Paris.\n"), process.stderr
    assert ("using the slow CPU mode" in process.stderr) != HAS_GPU


def test_generate_refuses_an_unsupported_model_at_start_up(tmp_path):
    BloomForCausalLM(BloomConfig(vocab_size=64, hidden_size=512, n_layer=1, n_head=1)).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    process = run_command("generate", "Hello", "--model", str(tmp_path))
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("fp4-backend: ")
    assert "FP4_STREAM does not support head size 512" in process.stderr.splitlines()[-1]


def test_generate_explains_a_prompt_that_is_too_long():
    process = run_command("generate", "word " * 9000, "--model", MODEL)
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("fp4-backend: This model's maximum context length is 8192")
