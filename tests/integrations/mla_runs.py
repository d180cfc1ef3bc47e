"""engine_runs.py for an MLA model, checked by test_mla.py."""

import multiprocessing

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.v1.executor import multiproc_executor

from tests.integrations.engine_runs import SHARE_THE_GPU
from tests.integrations.features.scenarios import _register as register
from tests.models import HAS_GPU

# The last repeats itself, so that n-gram drafts are made.
PROMPTS = [[5 + (token * token + seed) % 241 for token in range(length)] for seed, length in ((0, 330), (7, 150))]
PROMPTS += [[9, 8, 7], [5 + token % 12 for token in range(70)]]


class MlaProbe:
    def layers(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return [layer for layer in layers if hasattr(layer, "kv_b_proj")]

    def shrink_prefill_workspace(self):
        """So that a short context takes several rounds."""
        for groups in self.model_runner.attn_groups:
            for builder in (builder for group in groups for builder in group.metadata_builders):
                builder.chunked_prefill_workspace_size = 128

    def probe(self):
        layer, block = self.layers()[0], self.get_model().model.layers[0].self_attn
        method = (getattr(block, "fused_qkv_a_proj", None) or block.o_proj).quant_method
        found = {"cache": [str(layer.kv_cache.dtype), *layer.kv_cache.shape[1:]], "blocks": len(layer.kv_cache)}
        found["projection"] = type(getattr(method, "bf16_method", method)).__name__
        if hasattr(layer.impl, "ring"):
            found["ring_entries"] = (layer.impl.ring.entry_slots >= 0).sum(1).max().item()
            found["scales"], found["mean"] = layer.impl.layer.smoothing.tolist(), layer.impl.layer.mean.tolist()
        return found

    def start_profile(self):
        activities = [torch.profiler.ProfilerActivity.CPU] + [torch.profiler.ProfilerActivity.CUDA] * HAS_GPU
        self.mla_profile = torch.profiler.profile(activities=activities)
        self.mla_profile.start()

    def stop_profile(self):
        """The names of all operations and kernels, and of the kernels that a CUDA graph launched."""
        self.mla_profile.stop()
        events = self.mla_profile.profiler.kineto_results.events()
        replays = {event.correlation_id() for event in events if "GraphLaunch" in event.name()}
        kernels = [event for event in events if event.device_type().name == "CUDA"]
        captured = {event.name() for event in kernels if event.correlation_id() in replays}
        return {"ran": sorted({event.name() for event in events}), "captured": sorted(captured)}


def answers(outputs):
    return [
        {
            "tokens": output.outputs[0].token_ids,
            "logprobs": [{token: at.logprob for token, at in step.items()} for step in output.outputs[0].logprobs],
        }
        for output in outputs
    ]


def serve_kimi_linear(folder, **arguments):
    if not HAS_GPU:  # its runner's state insists on layers of delta attention
        del ModelRegistry.models["KimiLinearForCausalLM"].load_model_cls().get_model_state_cls
    return serve(folder, **arguments)


def serve_sparse_mla(folder, **arguments):
    """From the class that vLLM would choose on a GPU."""
    from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM

    for architecture in "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM":
        ModelRegistry.register_model(architecture, DeepseekV32ForCausalLM)
    return serve(folder, **arguments)


def serve(folder, **arguments):
    settings = {"attention_backend": "FP4_STREAM", "max_num_seqs": 4, "max_num_batched_tokens": 100}
    settings |= {"worker_extension_cls": f"{__spec__.name}.MlaProbe", "max_logprobs": 256, **SHARE_THE_GPU}
    if not HAS_GPU:  # each spawned worker would import vLLM again
        multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    register(folder)
    llm = LLM(folder, skip_tokenizer_init=True, **settings | arguments)
    llm.collective_rpc("shrink_prefill_workspace")
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    greedy = SamplingParams(temperature=0, max_tokens=8, logprobs=256, ignore_eos=True)
    fresh, probed = llm.generate(prompts, greedy), llm.collective_rpc("probe")[0]
    again = llm.generate(prompts, greedy)
    llm.collective_rpc("start_profile")
    llm.generate(prompts[2], SamplingParams(max_tokens=3, ignore_eos=True))
    return {
        "fresh": answers(fresh),
        "again": answers(again),
        "cached": [output.num_cached_tokens for output in again],
        **llm.collective_rpc("stop_profile")[0],
        **probed,
    }
