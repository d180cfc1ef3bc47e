"""Running the probe through a model. It shows what each attention call is like, and gives the powers for its scales."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoTokenizer, DynamicCache

from fp4_backend.integrations.transformers.attention import Call, NewStates, exact_attention
from fp4_backend.integrations.transformers.refusals import refusal
from fp4_backend.smoothing.meter import Meter, Powers
from fp4_backend.smoothing.model import configured_rope, sample_weights
from fp4_backend.smoothing.probe import SEQUENCE_TOKENS, probe_sequences
from fp4_backend.smoothing.scales import Rope


class LayerSpec(NamedTuple):
    """One call to attention in a forward pass."""

    module: "weakref.ref[nn.Module]"
    layer_index: int  # of the cache's layer. Where several calls have the same, the first writes and the others read
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    device: torch.device
    window: int | None
    scoring: tuple[float | None, float | None]  # the scale and the soft cap
    sinks: torch.Tensor | None
    rope: Rope


@dataclass(frozen=True, eq=False)
class Survey:
    """What the probe found. It holds while `sequences`, `setup` and `weights` do."""

    specs: list[LayerSpec]  # in the order of a forward pass
    powers: dict[int, Powers]  # by layer index
    sequences: list[list[int]]
    setup: tuple[str, set[torch.device]]
    weights: torch.Tensor
    has_first_weights: bool

    def __deepcopy__(self, _: Any) -> "Survey":
        return self


_SURVEYS: weakref.WeakKeyDictionary[nn.Module, Survey] = weakref.WeakKeyDictionary()


def survey_of(model: Any, tokenizer: Any = None) -> Survey:
    """The last one, unless the model has changed since."""
    last = _SURVEYS.get(model)
    sequences = last.sequences if last and tokenizer is None else _sequences(model, tokenizer)
    setup = model.config.to_json_string(use_diff=False), {weight.device for weight in model.parameters()}
    weights = sample_weights([model])
    same_weights = last is None or torch.equal(weights, last.weights)
    if last and same_weights and (sequences, setup) == (last.sequences, last.setup):
        return last
    probe = _Probe(model.config)
    with _evaluating(model):
        model(input_ids=torch.tensor(sequences, device=model.device), cache=probe, use_cache=True)
    if not probe.specs:
        raise refusal("this model, which has no attention layer that uses a cache")
    powers = {index: meter.powers() for index, meter in probe.meters.items()}
    is_first = same_weights and (last is None or last.has_first_weights)
    survey = _SURVEYS[model] = Survey(probe.specs, powers, sequences, setup, weights, is_first)
    return survey


class _Probe(DynamicCache):
    """It stores no keys. Its attention is exact, so the cache's error is not in the measurement."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.text_config = config.get_text_config(decoder=True)
        self.specs: list[LayerSpec] = []
        self.meters: dict[int, Meter] = {}
        self._written: dict[int, tuple[NewStates, LayerSpec]] = {}

    def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[NewStates, NewStates]:
        states = NewStates(self._attend, layer_idx, keys, values)
        return states, states

    @torch.compiler.disable
    def _attend(self, call: Call) -> torch.Tensor:
        module, query, states, mask, settings = call
        mask.check_causal(mask.window)
        index, (_, kv_heads, _, head_size), sinks = states.layer_index, states.keys.shape, settings.get("s_aux")
        sizes = query.shape[1], kv_heads, head_size, states.values.shape[3]
        rope = configured_rope(module, self.text_config, head_size)
        sinks = None if sinks is None else sinks.detach().contiguous()
        spec = LayerSpec(weakref.ref(module), index, *sizes, query.device, mask.window, call.scoring, sinks, rope)
        written, writer = self._written.setdefault(index, (states, spec))
        if written is not states or (writer.window, writer.device) != (spec.window, spec.device):
            raise refusal("layers that write one cache twice, or share it across devices or windows")
        self.specs.append(spec)

        sides = {"queries": query} | ({"keys": states.keys, "values": states.values} if writer is spec else {})
        meter = self.meters.setdefault(index, Meter(kv_heads))
        for side, sequences in sides.items():
            for rows in sequences:
                meter.add(side, rows.transpose(0, 1))
        return exact_attention(module, query, states.keys, states.values, mask, settings)


def _sequences(model: Any, tokenizer: Any) -> list[list[int]]:
    config = model.config.get_text_config(decoder=True)
    most_tokens = getattr(config, "max_position_embeddings", None) or SEQUENCE_TOKENS
    limits = config.vocab_size, getattr(config, "bos_token_id", None), most_tokens
    if tokenizer is None:
        with suppress(Exception):  # each kind of tokenizer fails in its own way where its files are missing
            tokenizer = AutoTokenizer.from_pretrained(
                model.name_or_path, local_files_only=True, trust_remote_code=False
            )
    encode = None if tokenizer is None else partial(tokenizer.encode, add_special_tokens=False)
    sequences = probe_sequences(encode, *limits)
    if model.name_or_path and sequences == probe_sequences(None, *limits):
        warnings.warn("FP4Cache has no tokenizer, so its probe is of random tokens; pass tokenizer=", stacklevel=1)
    return sequences


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
