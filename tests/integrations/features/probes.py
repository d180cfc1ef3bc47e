"""What the feature tests look at inside a worker. Each function is for `collective_rpc`."""

from collections import defaultdict

import torch

from fp4_backend.cache.reference import pages
from fp4_backend.integrations.vllm.scales.probe import our_layers

RECENT_TOKENS = 16


def watch_steps(worker):
    """From now on, note each decode step's width and whether Python ran it, and what the ring held before it."""
    from fp4_backend.integrations.vllm.builder import Fp4StreamBuilder
    from fp4_backend.integrations.vllm.impl import Fp4StreamImpl

    build, forward = Fp4StreamBuilder.build, Fp4StreamImpl.forward
    layers = worker.vllm_config.compilation_config.static_forward_context
    worker.ring_hits, worker.decodes, worker.eager = defaultdict(list), [], []

    def watched_build(self, common_prefix_len, common_attn_metadata, **options):
        for name in self.layer_names:
            worker.ring_hits[name] += _ring_hits(layers[name], common_attn_metadata)
        batch = build(self, common_prefix_len, common_attn_metadata, **options)
        if not batch.long.tokens:
            worker.decodes.append(batch)
        return batch

    def watched_forward(self, layer, query, key, value, kv_cache, attn_metadata, *others, **options):
        worker.eager.append(attn_metadata)
        return forward(self, layer, query, key, value, kv_cache, attn_metadata, *others, **options)

    Fp4StreamBuilder.build, Fp4StreamImpl.forward = watched_build, watched_forward


def report_steps(worker):
    eager = set(map(id, worker.eager))
    return {
        "ring_hits": {name: sum(hits) / len(hits) for name, hits in worker.ring_hits.items() if hits},
        "captured_widths": sorted({batch.short.max_query_len for batch in worker.decodes if id(batch) not in eager}),
    }


def watch_cascades(worker):
    """From now on any saving pays. Note the pages that each step's requests shared, and the twin graphs that ran."""
    from fp4_backend.common.cascade.planner import CascadePlanner
    from fp4_backend.common.tuning import tuning_table
    from fp4_backend.integrations.vllm.cascades import Twin

    tuning_table()["cascade"].update(least_saving_us=1e-6, steps_between_looks=2)
    graphs = worker.model_runner.cudagraph_manager
    plan, replay, worker.cascades = CascadePlanner.plan, graphs.run_fullgraph, {"shared_pages": [], "twins": 0}

    def watched_plan(self, batch):
        if found := plan(self, batch):
            requests = slice(found.cascade.prefixes.num_requests)
            shared = batch.kv_lens[requests] - self.groups.suffix_lens[requests]
            worker.cascades["shared_pages"].append((shared // 64).tolist())
        return found

    def watched_replay(graph):
        worker.cascades["twins"] += isinstance(graph, Twin)
        return replay(graph)

    CascadePlanner.plan, graphs.run_fullgraph = watched_plan, watched_replay


def report_cascades(worker):
    return worker.cascades


def watch_drafts(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    worker.drafted = []
    next(layer for layer in layers if layer.is_draft_layer).register_forward_hook(
        lambda layer, inputs, output: worker.drafted.append(output.clone())
    )


def report_drafts(worker):
    return worker.drafted[0].tolist()


def wipe_cache(worker):
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        layer.kv_cache[:32].view(torch.uint8).fill_(0xFF)  # more pages than a test writes


def read_scales(worker):
    return next(iter(our_layers(worker).values())).smoothing.key_scales.tolist()


def _ring_hits(layer, step):
    """For each of the decodes' latest tokens, whether it reads otherwise with the ring."""
    hits, cache = [], layer.impl.cache_in(layer.kv_cache)
    lengths = zip(step.query_start_loc.diff().tolist(), step.seq_lens.tolist(), step.block_table_tensor, strict=False)
    for queries, length, page_row in lengths:
        if 0 < queries <= 8 and length - queries >= RECENT_TOKENS:
            position = torch.arange(length - queries - RECENT_TOKENS, length - queries, device=cache.device)
            slots, recent = pages.slots_at(page_row, position), position >= 0
            hits += (pages.read(cache, slots, recent)[1] != pages.read(cache, slots, ~recent)[1]).any(2).all(1).tolist()
    return hits
