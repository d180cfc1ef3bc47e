"""Noticing, inside a worker, that its weights are no longer those that the scales were measured on."""

from typing import Any

import torch

from fp4_backend.integrations.shared.scales import of_all_ranks
from fp4_backend.integrations.vllm import hooks, names
from fp4_backend.smoothing.model import sample_weights


def watch(worker: Any) -> None:
    for model in _models(worker):
        if hasattr(model, "load_weights"):
            hooks.count_as_weight_access(model.__class__, "load_weights")  # a trainer in this process calls it directly
    worker.fp4_weights_sample = sample_weights(_models(worker))


def have_changed(worker: Any) -> bool:
    """Since the last call, on any rank."""
    before, worker.fp4_weights_sample = worker.fp4_weights_sample, sample_weights(_models(worker))
    return any(of_all_ranks(not torch.equal(before, worker.fp4_weights_sample), names.get_tp_group()))


def _models(worker: Any) -> list[Any]:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]
