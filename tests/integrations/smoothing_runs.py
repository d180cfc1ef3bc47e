"""Loads models in the real engine, one after another, and reports their smoothing to test_smoothing.py.

python -m tests.integrations.smoothing_runs CASES REPORT
"""

import json
import sys
from pathlib import Path

from vllm import LLM, ModelRegistry, SamplingParams

from fp4_backend.integrations.vllm.local import our_layers


def read_smoothing(worker):
    smoothing = [impl.smoothing for impl in our_layers(worker).values()]
    return {"sources": [layer.source for layer in smoothing], "scales": smoothing[0].scales.tolist()}


def load(arguments):
    # Given the class itself, vLLM does not start a process to inspect it.
    (architecture,) = json.loads(Path(arguments["model"], "config.json").read_text())["architectures"]
    for name in {architecture, "TransformersForCausalLM"} & set(ModelRegistry.models):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    small = {"max_model_len": 128, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 24, "gpu_memory_utilization": 0.02}
    try:
        llm = LLM(attention_backend="FP4_STREAM", skip_tokenizer_init=True, enforce_eager=True, **small, **arguments)
    except ValueError as refusal:
        return {"refusal": str(refusal)}
    output = llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=2, ignore_eos=True, logprobs=0))
    report = {"ranks": llm.collective_rpc(read_smoothing), "logprob": output[0].outputs[0].cumulative_logprob}
    llm.llm_engine.engine_core.shutdown()
    return report


if __name__ == "__main__":
    cases, report = map(Path, sys.argv[1:])
    results = {}
    for name, arguments in json.loads(cases.read_text()).items():
        results[name] = load(arguments)
        report.write_text(json.dumps(results))
