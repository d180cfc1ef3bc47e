"""Measuring the scales, on an empty cache: at start-up, and after the weights have changed."""

import logging
from array import array
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.model import BUILT
from fp4_backend.integrations.shared.scales import MeteredScales, adopt_measured, pooled_powers
from fp4_backend.options import BACKEND_NAME
from fp4_backend.smoothing.probe import probe_sequences

logger = logging.getLogger(__name__)


class Probe:
    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.sequences, self.is_due = scheduler, _sequences(scheduler), False
        self.scales: dict[str, MeteredScales] = {
            f"layer {number} of {type(model).__name__}{' (draft)' * index}": layer.scales
            for index, (model, layers) in enumerate(BUILT.items())
            for number, layer in layers.owners.items()
            if layers.options.smoothing != "off"
        }

    def run_if_due(self) -> None:
        """Ahead of a request that would start while none runs. Running ones keep their pages, and so the old scales."""
        scheduler = self.scheduler
        if self.is_due and self.scales and scheduler.waiting_queue and scheduler.is_fully_idle(ignore_waiting=True):
            self.run()

    def run(self) -> None:
        """Without smoothing too, so that what only a step can show is refused at start-up."""
        self.is_due = False
        for scales in self.scales.values():
            scales.reset()
        for tokens in self.sequences if self.scales else self.sequences[:1]:
            self._empty_cache()
            self._measure(len(tokens))
            self._prefill(tokens)
            self._measure(0)
        self._empty_cache()
        if self.scales:
            adopt_measured(self.scales, pooled_powers(self.scales, names.get_parallel().tp_group), logger)
            logger.info("%s has measured its scales on a probe through the model's weights.", BACKEND_NAME)
        self.scheduler.device_module.synchronize()  # steps run on another stream

    def _measure(self, tokens: int) -> None:
        for scales in self.scales.values():
            scales.sequence_tokens = tokens

    def _empty_cache(self) -> None:
        self.scheduler.tree_cache.reset()
        self.scheduler.req_to_token_pool.clear()
        self.scheduler.token_to_kv_pool_allocator.clear()

    @torch.no_grad()
    def _prefill(self, tokens: list[int]) -> None:
        """In one step, so that attention is exact. Its result goes nowhere."""
        scheduler, sampling = self.scheduler, names.SamplingParams(temperature=0, max_new_tokens=1)
        sampling.normalize(None)
        request = names.Req("fp4-probe", "", array("q", tokens), sampling)
        request.init_next_round_input(scheduler.tree_cache)
        request.logprob_start_len, request.extend_end = -1, len(tokens)
        pools = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
        how = scheduler.model_config, scheduler.enable_overlap, scheduler.spec_algorithm
        with scheduler.device_module.StreamContext(scheduler.schedule_stream):
            scheduler.device_module.synchronize()
            batch = names.ScheduleBatch.init_new([request], *pools, *how)
            batch.prepare_for_extend()
            scheduler.run_batch(batch)
            scheduler.device_module.synchronize()


def _sequences(scheduler: Any) -> list[list[int]]:
    config, tokenizer = scheduler.model_config, scheduler.tokenizer
    if tokenizer is None:  # a trainer's engine often skips one that the model has
        with suppress(Exception):  # each kind of tokenizer fails in its own way where its files are missing
            tokenizer = names.get_tokenizer(names.get_serving().tokenizer_path, local_files_only=True)
    encode = None if tokenizer is None else partial(tokenizer.encode, add_special_tokens=False)
    first_token = getattr(config.hf_text_config, "bos_token_id", None)
    return probe_sequences(encode, config.vocab_size, first_token, scheduler.max_req_input_len)
