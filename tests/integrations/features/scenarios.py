"""What the feature tests do with an engine. Each function runs in its own process, and returns JSON."""

import json
import math
import os
import random
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from zlib import crc32

import torch
from PIL import Image
from vllm import LLM, AsyncEngineArgs, EngineArgs, ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.utils.argparse_utils import FlexibleArgumentParser

from fp4_backend.integrations.vllm.connectors import page_identity
from tests.integrations.features import probes
from tests.integrations.features.checkpoints import BROKEN_TOKEN, IMAGE_TOKEN, VOCABULARY
from tests.models import HAS_GPU

STOCK = "FLASH_ATTN" if HAS_GPU else "CPU_ATTN"
NEW_TOKENS = 10
CACHE_BYTES = 1 << 26
DRAFTERS = {
    "Gemma4ForCausalLM": ["Gemma4MTPModel"],
    "LlamaForCausalLM": ["Eagle3LlamaForCausalLM"],
    "Qwen3_5ForCausalLM": ["Qwen3_5MTP"],
}


def _random_tokens(count, seed):
    return random.Random(seed).choices(range(5, VOCABULARY), k=count)


# Their answers cross the edges of pages. The last has a prefix hit on the first.
PROMPTS = [_random_tokens(186, 0), _random_tokens(60, 1), _random_tokens(186, 0)[:70] + _random_tokens(52, 2)]


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):
    """For models that Transformers cannot write. Unlike vLLM's dummies, these weights make attention matter."""

    def load_weights(self, model, model_config):
        for name, weight in model.named_parameters():
            draws = torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(crc32(name.encode())), device="cpu"
            )
            weight.data.copy_(draws * weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1 + 0.1 * draws)


def _register(model):
    """Given the class itself, vLLM does not start a process to inspect it."""
    (architecture,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    for name in {architecture, "TransformersForCausalLM", *DRAFTERS.get(architecture, ())} & set(ModelRegistry.models):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@contextmanager
def running(model, **settings):
    _register(model)
    defaults = {"attention_backend": "FP4_STREAM", "skip_tokenizer_init": True, "disable_log_stats": False}
    defaults |= {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 100, "max_logprobs": VOCABULARY}
    defaults |= {"kv_cache_memory_bytes": CACHE_BYTES, "gpu_memory_utilization": 0.02}
    if HAS_GPU:
        defaults["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    llm = LLM(model, **defaults | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts, image=False, adapter=None, **sampling):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    for number, request in enumerate(requests if image else ()):
        picture = Image.frombytes("RGB", (32, 32), random.Random(number % len(PROMPTS)).randbytes(3 * 32 * 32))
        tokens = request["prompt_token_ids"]
        request |= {
            "prompt_token_ids": [*tokens[:55], IMAGE_TOKEN, *tokens[55:]],
            "multi_modal_data": {"image": picture},
        }
    sampling = {"temperature": 0, "max_tokens": NEW_TOKENS, "logprobs": 20, "ignore_eos": True} | sampling
    lora = LoRARequest("adapter", 1, adapter) if adapter else None
    return llm.generate(requests, SamplingParams(**sampling, detokenize=False), lora_request=lora, use_tqdm=False)


def describe(llm, outputs, prompts=PROMPTS):
    counters = {metric.name.removeprefix("vllm:"): getattr(metric, "value", None) for metric in llm.get_metrics()}
    answers = [
        {"prompt": prompt, "tokens": list(answer.token_ids), "logprobs": _plain(answer.logprobs)}
        for prompt, output in zip(prompts, outputs, strict=True)
        for answer in output.outputs
    ]
    return {"answers": answers, "cached": [output.num_cached_tokens for output in outputs], "counters": counters}


def answer(model, engine, request):
    with running(model, **engine) as llm:
        return _answer(llm, **request)


def _answer(llm, **request):
    llm.collective_rpc(probes.watch_steps)
    report, config = describe(llm, generate(llm, PROMPTS, **request)), llm.llm_engine.vllm_config
    report |= {"asynchronous": config.scheduler_config.async_scheduling, "blocks": config.cache_config.num_gpu_blocks}
    return report | {"workers": llm.collective_rpc(probes.report_steps)}


def answer_again(model, engine, request):
    """As on a processor for which vLLM would widen a hybrid's states."""
    with mock.patch("torch.cpu._is_avx512_bf16_supported", return_value=True), running(model, **engine) as llm:
        generate(llm, PROMPTS, max_tokens=1)
        return _answer(llm)


def answer_in_a_group(model, engine, request):
    """Five requests begin with the same two pages, and one does not."""
    prompts = [PROMPTS[0][:128] + _random_tokens(35 + 5 * member, 10 + member) for member in range(5)] + PROMPTS[1:2]
    with running(model, max_num_seqs=8, **engine) as llm:
        llm.collective_rpc(probes.watch_cascades)
        return describe(llm, generate(llm, prompts), prompts) | llm.collective_rpc(probes.report_cascades)[0]


def answer_watching_drafts(model, engine):
    """`drafted` is what the draft model's first attention layer makes of the first step's prompt."""
    with running(model, **engine) as llm:
        llm.collective_rpc(probes.watch_drafts)
        return _answer(llm) | {"drafted": llm.collective_rpc(probes.report_drafts)[0]}


def texts_to_score(answers):
    """Each prompt with its answer; and those answers behind other prompts."""
    texts = [answer["prompt"] + answer["tokens"] for answer in answers]
    return texts, [_random_tokens(len(text) - NEW_TOKENS - 1, seed=9) + text[-NEW_TOKENS - 1 :] for text in texts]


def score(model, engine, request, answers):
    """A stock backend's log-probabilities along `answers`; and again behind other prompts."""
    texts, changed = texts_to_score(answers)
    settings = {"attention_backend": STOCK, "enforce_eager": True, "max_num_batched_tokens": 2048}
    with running(model, **settings | engine) as llm:
        outputs = generate(llm, texts + changed, **request, max_tokens=1, prompt_logprobs=VOCABULARY)
    steps = [_plain(output.prompt_logprobs[-NEW_TOKENS:]) for output in outputs]
    return {"logprobs": steps[: len(texts)], "with_other_prompts": steps[len(texts) :]}


def embed(model, engine):
    with running(model, runner="pooling", skip_tokenizer_init=False, max_num_batched_tokens=512, **engine) as llm:
        outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in PROMPTS], use_tqdm=False)
    return {"embeddings": [output.outputs.embedding for output in outputs]}


def start(model, engine):
    try:
        with running(model, **engine) as llm:
            cache = llm.llm_engine.vllm_config.cache_config
            scales = llm.collective_rpc(probes.read_scales) if "attention_backend" not in engine else None
            return {"scales": scales, "tokens": cache.kv_cache_size_tokens, "block_size": cache.block_size}
    except ValueError as refusal:
        return {"refusal": str(refusal)}


def serve_from_yaml(model, file):
    """As `vllm serve MODEL --config FILE` reads it."""
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", model, *parser.load_config_file(file)]))
    given = ("attention_backend", "kv_cache_dtype", "block_size", "additional_config")
    with running(model, **{name: getattr(arguments, name) for name in given}) as llm:
        report = describe(llm, generate(llm, PROMPTS))
        return report | {"block_size": llm.llm_engine.vllm_config.cache_config.block_size}


def configure(folder, launches):
    """What vLLM makes of each launch, before any engine starts."""
    os.chdir(folder)
    found = {}
    for label, arguments in launches.items():
        _register(arguments["model"])
        try:
            if transfer := arguments.get("kv_transfer_config"):
                arguments["kv_transfer_config"] = KVTransferConfig(**transfer)
            given = {"attention_backend": "FP4_STREAM", "skip_tokenizer_init": True, "max_model_len": 256} | arguments
            config = EngineArgs(**given).create_engine_config()
        except ValueError as refusal:
            found[label] = {"refusals": str(refusal).splitlines()}
        else:
            cache = config.cache_config
            found[label] = {"refusals": [], "cache": [cache.cache_dtype, cache.block_size]}
            found[label]["identity"] = config.kv_transfer_config and page_identity(config)
    return found


def answer_after_sleep(model, engine, request):
    """After level 1, and then after level 2."""
    with running(model, enable_sleep_mode=True, **engine) as llm:
        outputs = []
        generate(llm, PROMPTS[::-1])
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            if level == 2:
                llm.collective_rpc("reload_weights")
            outputs += generate(llm, PROMPTS)
        return describe(llm, outputs, PROMPTS * 2)


def answer_beside_nan(model, engine, request):
    """Requests with a NaN embedding write the prompts' first pages. Others then run beside these, and after them."""
    broken = [[*prompt[:66], BROKEN_TOKEN, *prompt[66:]] for prompt in PROMPTS]
    with running(model, num_gpu_blocks_override=10, **engine) as llm:
        generate(llm, broken[:1])
        outputs = generate(llm, PROMPTS[:2] + broken)
        llm.reset_prefix_cache()
        report = describe(llm, outputs[:2] + generate(llm, PROMPTS), PROMPTS[:2] + PROMPTS)
    return report | {
        "broken_is_finite": [math.isfinite(output.outputs[0].cumulative_logprob) for output in outputs[2:]]
    }


def answer_from_offloaded_pages(model, engine, request):
    """The GPU's own copies are wiped first."""
    with running(model, **engine) as llm:
        found = [output.num_cached_tokens for output in generate(llm, PROMPTS[:1])]
        for _ in range(5):  # a connector stores in the background, and hears of it in a later step
            time.sleep(0.2)
            generate(llm, [PROMPTS[1][:10]], max_tokens=2)
        assert llm.reset_prefix_cache()
        llm.collective_rpc(probes.wipe_cache)
        return describe(llm, generate(llm, PROMPTS[:1]), PROMPTS[:1]) | {"found_at_first": found[0]}


def prefill_for_another(model, engine, handover):
    """Holds the pages until the file `handover` is removed."""
    with running(model, **engine) as llm:
        (output,) = generate(
            llm, PROMPTS[:1], max_tokens=1, extra_args={"kv_transfer_params": {"do_remote_decode": True}}
        )
        Path(f"{handover}.part").write_text(json.dumps(output.kv_transfer_params))
        Path(f"{handover}.part").rename(handover)
        while Path(handover).exists():
            time.sleep(0.1)
    return {}


def decode_for_another(model, engine, handover):
    with running(model, **engine) as llm:
        transfer = {"kv_transfer_params": json.loads(Path(handover).read_text())}
        return describe(llm, generate(llm, PROMPTS[:1], extra_args=transfer), PROMPTS[:1])


def _plain(steps):
    return [{token: choice.logprob for token, choice in step.items()} for step in steps or ()]
