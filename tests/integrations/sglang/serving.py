"""SGLang's engine with our backend, and what a test may ask of its scheduler's process."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from sglang.srt.entrypoints import engine as entry
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

from tests.integrations.conformance.session import NEW_TOKENS
from tests.integrations.sglang import graphs
from tests.integrations.sglang.runs import FREE_BYTES
from tests.models import HAS_GPU

SMALL = {
    "max_total_tokens": 4096 if HAS_GPU else 1 << 30,
    "max_running_requests": 8,
    "chunked_prefill_size": 64,
    "context_length": 512,
}
SMALL |= {"cuda_graph_bs_decode": [1, 2, 8], "cuda_graph_bs_prefill": [16, 64], "mem_fraction_static": 0.99}
SMALL |= {"skip_tokenizer_init": True, "log_level": "info", "random_seed": 0, "sampling_backend": "pytorch"}


def _inspect(scheduler, file):
    from fp4_backend.cache.reference.ring import find_entries
    from fp4_backend.integrations.sglang.model import BUILT

    found = {"overlap": scheduler.enable_overlap, "cache_tokens": scheduler.max_total_num_tokens, "ring_hits": []}
    for layers in BUILT.values():
        for ring in layers.rings.values():
            latest = ring.entry_slots[ring.last_used.argmax()].long()
            found["ring_hits"].append(int(find_entries(ring, latest[latest >= 0])[0].sum()))
    runner = scheduler.tp_worker.model_runner
    found["token_bytes"] = max(layer.cache.pages[0, 0].nbytes for layer in BUILT[runner.model].owners.values()) / 64
    found["cache_bytes"] = sum(
        each.cache.pages.untyped_storage().nbytes() for built in BUILT.values() for each in built.owners.values()
    )
    found["graphs"], found["replayed"] = runner.decode_cuda_graph_capture_bs, graphs.REPLAYS
    Path(file).write_text(json.dumps(found))


def _run_scheduler(*arguments, **keywords):
    if not HAS_GPU:
        from tests import quick_interpreter

        quick_interpreter.install()
        graphs.install()
        KVCacheConfigurator._profile_available_bytes = lambda *_: FREE_BYTES
    Scheduler.inspect = _inspect
    run_scheduler_process(*arguments, **keywords)


class Engine(entry.Engine):
    run_scheduler_process_func = staticmethod(_run_scheduler)

    def inspect(self):
        with tempfile.NamedTemporaryFile() as file:
            self.collective_rpc("inspect", file=file.name)
            return json.load(file)

    def answer(self, prompts, temperature=0):
        """In the conformance suite's form, each with SGLang's own account of it."""
        sampling = {"max_new_tokens": NEW_TOKENS, "temperature": temperature, "ignore_eos": True}
        vocabulary = [list(range(self.tokenizer_manager.model_config.vocab_size))] * len(prompts)
        outputs = self.generate(
            input_ids=prompts, sampling_params=sampling, return_logprob=True, token_ids_logprob=vocabulary
        )
        return [
            {
                "prompt": prompt,
                "tokens": output["output_ids"],
                "logprobs": [[each[0] for each in step] for step in output["meta_info"]["output_token_ids_logprobs"]],
                "cached": output["meta_info"]["cached_tokens"],
                "accepted": output["meta_info"].get("spec_accept_rate"),
            }
            for prompt, output in zip(prompts, outputs, strict=True)
        ]


@contextmanager
def running(folder, **arguments):
    engine = Engine(model_path=str(folder), attention_backend="fp4_stream", **SMALL | arguments)
    try:
        yield engine
    finally:
        engine.shutdown()
