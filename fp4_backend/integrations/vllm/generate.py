"""One prompt through the real engine, for `fp4-backend generate`."""

import os
import sys
from contextlib import redirect_stdout
from typing import Any

import torch

from fp4_backend.config import BACKEND_NAME, CPU_MODE_VARIABLE, cpu_mode_requested
from fp4_backend.integrations.vllm import names, plugin


def generate(prompt: str, model: str, max_tokens: int) -> str:
    """The model's greedy answer; a prompt is a chat message where the model has a chat template."""
    if problem := names.version_problem():
        raise ValueError(problem)
    if model.startswith(("/", ".")) and not os.path.exists(model):
        raise ValueError(f"{model!r} does not exist; give --model a folder or a Hugging Face model id")
    # In this process, an error reaches the caller and not only the log.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    memory: dict[str, Any] = {}
    if cpu_mode_requested() or not torch.cuda.is_available():
        cause = f"{CPU_MODE_VARIABLE} is set" if cpu_mode_requested() else "No GPU was found"
        print(f"{cause}: using the slow CPU mode.", file=sys.stderr)
        os.environ[CPU_MODE_VARIABLE] = "1"
        plugin.prepare_cpu_mode()
    else:
        print(f"Using {torch.cuda.get_device_name()}.", file=sys.stderr)
        free, total = torch.cuda.mem_get_info()
        memory["gpu_memory_utilization"] = 0.85 * free / total  # a desktop's GPU is never empty

    with redirect_stdout(sys.stderr):  # vLLM logs to stdout, which is for the answer
        from vllm import LLM, SamplingParams

        if _states_its_context(model):
            memory["max_model_len"] = -1  # as much of it as fits
        llm = LLM(model, attention_backend=BACKEND_NAME, max_num_seqs=1, enforce_eager=True, **memory)
        sampling = SamplingParams(temperature=0, max_tokens=max_tokens)
        try:
            if llm.get_tokenizer().chat_template:
                answers = llm.chat([{"role": "user", "content": prompt}], sampling, use_tqdm=False)
            else:
                answers = llm.generate(prompt, sampling, use_tqdm=False)
        except names.VLLMClientError as refused:
            raise ValueError(str(refused)) from refused
    return answers[0].outputs[0].text


def _states_its_context(model: str) -> bool:
    from transformers import PreTrainedConfig

    config, _ = PreTrainedConfig.get_config_dict(model)
    return "max_position_embeddings" in (config.get("text_config") or config)
