"""One prompt through the real engine, for `fp4-backend generate`."""

import sys
from contextlib import redirect_stdout

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools.local import prepare
from fp4_backend.options import BACKEND_NAME


def generate(prompt: str, model: str, max_tokens: int) -> str:
    """The model's greedy answer; a prompt is a chat message where the model has a chat template."""
    memory = prepare(model)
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
