"""Sessions with `LLM(...)`, each run in its own process by test_engine.py, which checks what they report."""

from unittest import mock

import torch
from vllm import LLM, SamplingParams

from tests.models import HAS_GPU, MODEL, buried_fact, filler

SHARE_THE_GPU = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.05} if HAS_GPU else {}
CODES = (48213, 90577, 31864)
TINY_PROMPTS = [list(range(5, 155)), list(range(200, 130, -1))]
LONG_TINY_PROMPTS = [[5 + token * token % 241 for token in range(400)]]


def start(model, **settings):
    return LLM(model, attention_backend="FP4_STREAM", max_num_seqs=4, **SHARE_THE_GPU, **settings)


class CacheProbe:
    """Joins vLLM's worker, to look at the cache from inside."""

    def probe_cache(self):
        from fp4_backend.integrations.vllm.impl import Fp4StreamImpl

        layers = self.vllm_config.compilation_config.static_forward_context.values()
        layers = [layer for layer in layers if isinstance(getattr(layer, "impl", None), Fp4StreamImpl)]
        cache = layers[0].kv_cache
        return {
            "cache": [str(cache.dtype), *cache.shape[1:]],
            "ring_entries": [(layer.impl.ring.entry_slots >= 0).sum(1).max().item() for layer in layers],
            "rings": len({id(layer.impl.ring) for layer in layers}),
        }

    def count_ring_hits(self):
        """From now on, count how many of each decode's latest 16 tokens the reference finds in the ring."""
        from fp4_backend.cache.reference import pages

        read, self.ring_hits = pages.read, []

        def counting_read(cache, slots, recent, repaired):
            fine, base = read(cache, slots, recent, repaired), read(cache, slots, recent & False, repaired)
            if recent.sum() == cache.ring.depth:
                self.ring_hits += (fine[1] != base[1]).flatten(1).any(1)[-16:].tolist()
            return fine

        pages.read = counting_read

    def count_prefills(self):
        """From now on: the plans that the prefill kernel runs, and the calls with no plan."""
        from fp4_backend.dense import ops
        from fp4_backend.dense.prefill import rounds

        self.prefills = mock.patch.object(rounds, "prefill_attention", wraps=rounds.prefill_attention).start()
        self.unplanned = mock.patch.object(ops, "_plan_for_call", wraps=ops._plan_for_call).start()

    def report_prefills(self):
        plans = [call.args[1] for call in self.prefills.call_args_list]
        return {
            "planned": len(plans),
            "unpacked": sum(plan.layout.workspace_pages > 0 for plan in plans),
            "unplanned": self.unplanned.call_count,
        }

    def watch_native_prefills(self):
        """From now on, compare what the all-FP4 kernel is launched with against the builder's and the CSR's."""
        from fp4_backend.integrations.vllm.builder import Fp4StreamBuilder
        from fp4_backend.native.kernels import rounds as native_rounds

        build, allocate, invert = Fp4StreamBuilder.build, native_rounds.allocate_planes, native_rounds.block_csr
        kernel, latest, unwritten = native_rounds._attend, {}, 0x7F
        self.native_launches = launches = []

        def keep(name, call):
            def keeping(*arguments, **options):
                latest[name] = call(*arguments, **options)
                return latest[name]

            return keeping

        def marked_planes(*arguments):
            planes = allocate(*arguments)
            planes.residual.scales.fill_(unwritten)
            return planes

        def launch(grid, device, step, queries, tiles, marks, splits, offsets, *rest, **constants):
            batch = latest["batch"]
            ((_, plan, _),) = batch.plans.values()
            rows = latest["csr"].offsets.diff().view(-1, 2)
            scales = [planes.residual.scales.view(len(rows), -1) for planes in (tiles.of_keys, tiles.of_values)]
            launches.append(
                {
                    "builders_offsets": step.query_offsets is batch.query_offsets and step.kv_lens is batch.kv_lens,
                    "builders_tasks": splits is plan.tasks.splits
                    and offsets.data_ptr() == plan.tasks.offsets.data_ptr(),
                    "cached": (batch.kv_lens - batch.query_offsets.diff())[0].item(),
                    "rows_in_use": (rows > 0).T.tolist(),
                    "packed": [(side != unwritten).any(1).tolist() for side in scales],
                }
            )
            kernel(grid, device, step, queries, tiles, marks, splits, offsets, *rest, **constants)

        Fp4StreamBuilder.build, native_rounds.block_csr = keep("batch", build), keep("csr", invert)
        native_rounds.allocate_planes, native_rounds._attend = marked_planes, launch

    def report_native_prefills(self):
        return self.native_launches

    def watch_graphs(self):
        """From now on: the tokens of each step, and of the graph of mixed steps that it ran in."""
        graphs = self.model_runner.cudagraph_manager.fp4_graphs
        choose, self.steps = graphs.choose, []

        def choosing(runner, state):
            choose(runner, state)
            if state is not None and state.num_tokens > len(state.req_ids):
                self.steps.append([state.num_tokens, graphs.chosen and graphs.chosen.num_tokens])

        graphs.choose = choosing

    def report_graphs(self):
        smoothed = [smoothing.source for smoothing in self.model_runner.cudagraph_manager.fp4_graphs.smoothings]
        return {"steps": self.steps, "smoothed": smoothed}

    def profile_attention(self):
        """What a layer allocates while vLLM profiles memory, and the most that its prefill can."""
        from torch.profiler import profile

        impl = next(iter(self.vllm_config.compilation_config.static_forward_context.values())).impl
        query = torch.zeros(1, impl.num_heads, impl.head_size, device=impl.device)
        with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
            impl.forward(None, query, None, None, torch.empty(0), None, query)
        sizes = [max(event.cpu_memory_usage, event.device_memory_usage) for event in run.events()]
        return {"profiled_bytes": max(sizes), "workspace_bytes": impl.workspace_bytes()}

    def start_counters(self):
        from fp4_backend.integrations.vllm.tools.replay import _start_counters

        _start_counters(self)

    def report_counters(self):
        from fp4_backend.integrations.vllm.tools.replay import _read_counters

        return {"pages_read": _read_counters(self)}

    def report_ring_hits(self):
        return self.ring_hits


PROBE = {"worker_extension_cls": "tests.integrations.engine_runs.CacheProbe"}


def real_model():
    llm = start(MODEL, max_num_batched_tokens=100, **PROBE)
    prompts = [buried_fact(code, sentences) for code, sentences in zip(CODES, (25, 8, 16), strict=True)]
    greedy = SamplingParams(temperature=0, max_tokens=6)
    fresh = llm.generate(prompts, greedy)
    llm.collective_rpc("count_ring_hits")
    again = llm.generate(prompts, greedy)
    seeded = SamplingParams(temperature=1.5, top_k=50, top_p=0.95, seed=1, max_tokens=4)
    return {
        "fresh": [output.outputs[0].text for output in fresh],
        "again": [output.outputs[0].text for output in again],
        "cached": [output.num_cached_tokens for output in again],
        "ring_hits": llm.collective_rpc("report_ring_hits")[0],
        "sampled": [llm.generate("Once upon a", seeded)[0].outputs[0].text for _ in range(2)],
        **llm.collective_rpc("probe_cache")[0],
    }


def staggered_requests(preset):
    """A request arrives every other step, so that prompts run beside decodes. The later half hit the prefix cache."""
    settings = {
        "max_num_seqs": 64,
        "max_num_batched_tokens": 2048,
        "additional_config": {"fp4_backend": {"preset": preset}},
    }
    llm = LLM(MODEL, attention_backend="FP4_STREAM", **settings, **SHARE_THE_GPU, **PROBE)
    llm.collective_rpc("watch_graphs")
    codes = [10007 + 1831 * request for request in range(12)] * 2
    waiting = [(request, buried_fact(code, 1 + request % 12 * 7)) for request, code in enumerate(codes)]
    engine, answers, greedy = llm.llm_engine, {}, SamplingParams(temperature=0, max_tokens=6)
    while waiting or engine.has_unfinished_requests():
        if waiting:
            request, prompt = waiting.pop(0)
            engine.add_request(str(request), prompt, greedy)
        answers |= {output.request_id: output.outputs[0].text for _ in range(2) for output in engine.step()}
    found = [answers[str(request)] for request in range(len(codes))]
    return {"answers": found, "expected": [f" {code}" for code in codes], **llm.collective_rpc("report_graphs")[0]}


def sparse_model():
    options = {"fp4_backend": {"preset": "sparse", "sparse_share": 0.35, "dense_below": 512}}
    llm = start(MODEL, max_num_batched_tokens=256, additional_config=options, **PROBE)
    llm.collective_rpc("start_counters")
    prompt, greedy = f"{filler(40, seed=1)} {buried_fact(CODES[0], 90)}", SamplingParams(temperature=0, max_tokens=6)
    fresh, again = (llm.generate(prompt, greedy)[0] for _ in range(2))
    return {
        "answers": [fresh.outputs[0].text, again.outputs[0].text],
        "cached": again.num_cached_tokens,
        **llm.collective_rpc("report_counters")[0],
        **llm.collective_rpc("probe_cache")[0],
    }


def tiny_model(folder, every_page):
    sparsity = {"sparse_share": 1, "dense_below": 0} if every_page else {}
    options = {"fp4_backend": {"kernels": "auto" if HAS_GPU else "triton", **sparsity}}
    settings = {"block_size": 128, "max_num_batched_tokens": 100, "additional_config": options, **PROBE}
    llm = start(folder, skip_tokenizer_init=True, **settings)
    prompts = [{"prompt_token_ids": prompt} for prompt in (LONG_TINY_PROMPTS if every_page else TINY_PROMPTS)]
    llm.collective_rpc("count_prefills")
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4, logprobs=20, ignore_eos=True))
    return {
        **llm.collective_rpc("report_prefills")[0],
        **llm.collective_rpc("profile_attention")[0],
        "tokens": [output.outputs[0].token_ids for output in outputs],
        "logprobs": [
            [{token: choice.logprob for token, choice in step.items()} for step in output.outputs[0].logprobs]
            for output in outputs
        ],
        **llm.collective_rpc("probe_cache")[0],
    }


def accurate_model():
    llm = start(MODEL, max_num_batched_tokens=256, additional_config={"fp4_backend": {"preset": "accurate"}}, **PROBE)
    prompt, greedy = f"{filler(10, seed=1)} {buried_fact(CODES[0], 40)}", SamplingParams(temperature=0, max_tokens=6)
    fresh, again = (llm.generate(prompt, greedy)[0] for _ in range(2))
    answers = [fresh.outputs[0].text, again.outputs[0].text]
    return {"answers": answers, "cached": again.num_cached_tokens, **llm.collective_rpc("probe_cache")[0]}


def native_model(folder):
    options = {"fp4_backend": {"preset": "native", "kernels": "auto" if HAS_GPU else "triton"}}
    llm = start(folder, skip_tokenizer_init=True, max_num_batched_tokens=384, additional_config=options, **PROBE)
    llm.collective_rpc("watch_native_prefills")
    prompt = {"prompt_token_ids": LONG_TINY_PROMPTS[0]}
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=20))
    return {
        "logprobs": {token: choice.logprob for token, choice in output.outputs[0].logprobs[0].items()},
        "launches": llm.collective_rpc("report_native_prefills")[0],
        **llm.collective_rpc("profile_attention")[0],
    }


def full_memory():
    """The longest prompt, then the fullest batch, with whatever memory vLLM takes by default."""
    llm = LLM(MODEL, attention_backend="FP4_STREAM")
    config = llm.llm_engine.vllm_config
    longest = {"prompt_token_ids": [1000 + token % 999 for token in range(config.model_config.max_model_len - 4)]}
    fullest = [buried_fact(10000 + request, 3) for request in range(config.scheduler_config.max_num_seqs)]
    outputs = llm.generate([longest, *fullest], SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))
    return {"lengths": [len(output.outputs[0].token_ids) for output in outputs]}
