"""Our layers for one of SGLang's models, a target or a draft."""

from typing import Any

import torch

from fp4_backend.cache.tensors import RingIndex
from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.dense import Dense
from fp4_backend.integrations.sglang.latent import Latent
from fp4_backend.integrations.sglang.pools import pages_of
from fp4_backend.integrations.sglang.settings import given_options
from fp4_backend.integrations.sglang.steps import Steps
from fp4_backend.integrations.sglang.support import is_latent, model_refusals
from fp4_backend.integrations.shared.limits import with_room_for_drafts
from fp4_backend.integrations.shared.refusals import refusal, refuse
from fp4_backend.planner import StepPlanner


class ModelLayers:
    def __init__(self, model: torch.nn.Module, config: Any, device: str) -> None:
        self.options = with_room_for_drafts(given_options(), names.get_spec().speculative_num_steps or 0)
        refuse(model_refusals(config, self.options))  # nothing has looked at a draft model yet
        self.device, self.max_requests = torch.empty(0, device=device).device, names.get_schedule().max_running_requests
        common: dict[str, Any] = {"device": self.device, "max_requests": self.max_requests}
        self.by_module: dict[Any, Dense | Latent] = {}
        self.owners: dict[int, Any] = {}  # by SGLang's number for a cache
        for name, module in model.named_modules():
            if isinstance(module, names.RadixAttention):
                block, owner = model.get_submodule(name.rpartition(".")[0]), self.owners.get(module.layer_id)
                if is_latent(config):
                    layer = owner or Latent(block, self.options, **common)
                else:
                    layer = Dense(module, block, owner, config, self.options, **common)
                self.by_module[module] = layer
                self.owners.setdefault(module.layer_id, layer)
        if not self.owners:
            raise ValueError(refusal("this model, which has no attention layer that uses SGLang's cache"))
        self.rings: dict[bool, RingIndex] = {}  # by whether the pool is that of windows
        self.in_window_pool: dict[Any, bool] = {}
        if self.device.type == "cuda":
            for layer in {layer.variant: layer for layer in self.by_module.values()}.values():
                layer.warm_up(config.dtype)

    def attach(self, pool: Any) -> None:
        for module, layer in self.by_module.items():
            pages, is_window = pages_of(pool, module.layer_id)
            if is_window not in self.rings:
                depth = self.options.ring_tokens
                self.rings[is_window] = RingIndex.allocate(self.max_requests, ring_tokens=depth, device=self.device)
            layer.cache, self.in_window_pool[module] = layer.layer.view_cache(pages, self.rings[is_window]), is_window

    def make_steps(self, runner: Any) -> dict[bool, Steps]:
        """For each pool. Every backend has its own, as a draft model's steps are planned before the first runs."""
        pool, table = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
        if not self.rings:
            self.attach(pool)
        steps = {}
        for is_window, ring in self.rings.items():
            layers = [each.layer for key, each in self.by_module.items() if self.in_window_pool[key] == is_window]
            translate = pool.translate_loc_from_full_to_swa if is_window else None
            steps[is_window] = Steps(StepPlanner(layers, [ring]), table, translate)
        return steps

    @property
    def shrinkage(self) -> float:
        """At least this many values of SGLang's own cache take one byte of ours."""
        return min(layer.shrinkage for layer in self.owners.values())


BUILT: dict[torch.nn.Module, ModelLayers] = {}  # a process serves one target, and at most one draft


def layers_of(runner: Any) -> ModelLayers:
    """`runner` is a `ModelRunner` or its `KVCacheConfigurator`."""
    if runner.model not in BUILT:
        BUILT[runner.model] = ModelLayers(runner.model, runner.model_config, runner.device)
    return BUILT[runner.model]
