"""Noticing, inside a worker, that its weights are no longer those that the scales were measured on."""

from typing import Any

import torch

from fp4_backend.integrations.vllm import hooks
from fp4_backend.integrations.vllm.scales.probe import of_all_ranks

_SAMPLED_BYTES = 1 << 15  # of each parameter: one or more from every row of an attention projection


def watch(worker: Any) -> None:
    for model in _models(worker):
        if hasattr(model, "load_weights"):
            hooks.count_as_weight_access(model.__class__, "load_weights")  # a trainer in this process calls it directly
    worker.fp4_weights_sample = _sample(worker)


def have_changed(worker: Any) -> bool:
    """Since the last call, on any rank."""
    before, worker.fp4_weights_sample = worker.fp4_weights_sample, _sample(worker)
    return any(of_all_ranks(not torch.equal(before, worker.fp4_weights_sample)))


def _models(worker: Any) -> list[Any]:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


def _sample(worker: Any) -> torch.Tensor:
    """Of raw storage, so that it needs to know no layout or quantisation."""
    samples: dict[torch.device, list[torch.Tensor]] = {torch.device("cpu"): [torch.empty(0, dtype=torch.uint8)]}
    for model in _models(worker):
        for weight in (parameter.data for parameter in model.parameters()):
            if type(weight) is torch.Tensor and not weight.is_meta and weight.numel():
                first = int(weight.storage_offset()) * weight.itemsize
                stored = weight.new_empty(0, dtype=torch.uint8).set_(weight.untyped_storage())[first:][: weight.nbytes]
                samples.setdefault(weight.device, []).append(stored[:: len(stored) // _SAMPLED_BYTES | 1])
    return torch.cat([torch.cat(parts).cpu() for parts in samples.values()])
