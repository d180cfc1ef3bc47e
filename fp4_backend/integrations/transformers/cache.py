"""`FP4Cache`: Transformers' padded batches and cache operations, as steps of our layers."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from fp4_backend.common.batch import PlannedBatch
from fp4_backend.common.device import upload
from fp4_backend.integrations.transformers.attention import Call, NewStates
from fp4_backend.integrations.transformers.pages import PageGroup
from fp4_backend.integrations.transformers.probe import LayerSpec, Survey, survey_of
from fp4_backend.integrations.transformers.refusals import IMPLEMENTATION, refusal
from fp4_backend.integrations.transformers.scales import scales_for
from fp4_backend.options import Options

_CHANGING = -1  # as the turn: if it stays, an operation ended part-way
_OUT_OF_STEP = "this FP4Cache is another model's, or its last forward pass or operation ended early; make a new one"


class _Step(NamedTuple):
    batch: PlannedBatch | None  # None if it is all padding
    tokens: torch.Tensor | None  # where the real ones lie in [batch x token]; None if all are


class FP4Cache(Cache):
    """A 4-bit cache for `model`, which must use `attn_implementation="fp4_stream"`.

    `options` are those of docs/serving.md, such as `{"preset": "accurate"}`. `tokenizer` encodes the probe that
    smoothing is measured on; by default it is the one beside the model's checkpoint.
    """

    _real: np.ndarray  # bool [batch, token]: false at padding, which is not stored
    _records_past = False

    def __init__(
        self, model: Any, options: Options | Mapping[str, Any] | None = None, *, tokenizer: Any = None
    ) -> None:
        self.options = options if isinstance(options, Options) else Options.parse({} if options is None else options)
        super().__init__(layers=_layers_for(model))
        self._model = weakref.ref(model)  # so that a deep copy shares it
        self._adopt(survey_of(model, tokenizer))
        self._clear()

    @property
    def nbytes(self) -> int:
        """Of all that its attention layers hold: pages, those taken ahead, recent residuals, scales and plans."""
        return sum({held.data_ptr(): held.nbytes() for held in _storages(self._groups, set())}.values())

    @property
    def batch_size(self) -> int:
        return len(self._real) if self.get_seq_length() else -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """With padding. It grows as a forward pass ends."""
        return self._real.shape[1]

    @torch.compiler.disable
    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A model asks before its first layer, so an empty cache can still follow a change of weights."""
        if (model := self._model()) is None:
            raise ValueError(_OUT_OF_STEP)
        _check_model(model)
        if not self.get_seq_length() and not self._turn and (survey := survey_of(model)) is not self._survey:
            self._adopt(survey)
            self._clear()
        return self.get_seq_length() + query_length, 0

    def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[NewStates, NewStates]:
        states = NewStates(self._attend, layer_idx, keys, values)
        return states, states

    def reset(self) -> None:
        super().reset()
        self._clear()
        self._records_past = False

    def activate_past_recording(self, **settings: Any) -> None:
        """From now on, sliding layers give up their old pages only at a `crop`."""
        super().activate_past_recording(**settings)
        self._records_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """By minus this many tokens. A page keeps its anchor, which is its first key, until that is written again."""
        if (count := -operator.index(tokens_to_remove)) < 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {-count}")
        real = self._real[:, : max(self.get_seq_length() - count, 0)]
        lengths = real.sum(1)
        if real.size and not all(group.can_resume(lengths) for group in self._groups):
            raise ValueError(
                f"cannot crop {count} tokens, since a sliding window has dropped those before them; "
                "call activate_past_recording() before adding tokens that you may remove"
            )
        super().crop(-count)
        with self._changing():
            self._real = real
            for group in self._groups if self._records_past or not real.size else ():
                group.release(lengths)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx)
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select(indices)
        super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(torch.arange(len(self._real), device="cpu").repeat_interleave(repeats))
        super().batch_repeat_interleave(repeats)

    def _adopt(self, survey: Survey) -> None:
        self._scales, self._survey = scales_for(self._model(), survey, self.options), survey

    def _clear(self) -> None:
        alike: dict[Any, dict[int, LayerSpec]] = defaultdict(dict)
        for turn, spec in enumerate(self._survey.specs):
            alike[spec.window, spec.device][turn] = spec
        self._groups = [PageGroup(specs, self._scales, self.options) for specs in alike.values()]
        self._group_of = {turn: number for number, specs in enumerate(alike.values()) for turn in specs}
        self._real = self._real_after = np.ones((1, 0), bool)
        self._steps: list[_Step] = []  # each group's, during a forward pass
        self._turn = 0  # of the attention call that comes next

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._turn:
            raise ValueError(_OUT_OF_STEP)
        self._turn = _CHANGING
        with torch.inference_mode():
            yield
        self._turn = 0

    def _select(self, indices: torch.Tensor) -> None:
        if self.get_seq_length():
            sources = torch.arange(len(self._real), device="cpu")[torch.as_tensor(indices).cpu()].numpy()
            if sources.ndim != 1 or not sources.size:
                raise ValueError("select one or more sequences, by a vector; reset() empties the cache")
            with self._changing():
                self._rearrange(sources)

    def _rearrange(self, sources: np.ndarray) -> None:
        self._real = self._real[sources]
        for group in self._groups:
            group.rearrange(sources, self._real.sum(1))

    @torch.compiler.disable
    def _attend(self, call: Call) -> torch.Tensor:
        module, query, states, mask, _ = call
        turn, spec = self._turn, self._survey.specs[self._turn]
        if turn == _CHANGING or spec.module() is not module or spec.layer_index != states.layer_index:
            raise ValueError(_OUT_OF_STEP)
        if (call.scoring, query.device) != (spec.scoring, spec.device):
            raise ValueError("the model's attention or device has changed since this FP4Cache was filled; call reset()")
        mask.check_causal(spec.window)
        if skipped := states.keys.shape[2] - query.shape[2]:  # a layer that shares a cache, given only the last queries
            query = torch.nn.functional.pad(query, (0, 0, skipped, 0))
        batch, heads, tokens, _ = query.shape
        if not turn:
            self._begin(call)
        group, step = self._groups[self._group_of[turn]], self._steps[self._group_of[turn]]
        parts = [part.transpose(1, 2).flatten(0, 1) for part in (query, states.keys, states.values)]
        queries, keys, values = (part.contiguous() if step.tokens is None else part[step.tokens] for part in parts)
        out = queries.new_empty(len(queries), heads, spec.value_size)
        if step.batch is not None:
            with _running_on(spec.device):
                group.layers[turn](queries, keys, values, group.caches[spec.layer_index], step.batch, out=out)
        if step.tokens is not None:
            out = out.new_zeros(batch * tokens, heads, spec.value_size).index_copy_(0, step.tokens, out)
        self._turn = (turn + 1) % len(self._survey.specs)
        if not self._turn:
            self._real, self._steps = self._real_after, []
        return out.view(batch, tokens, heads, spec.value_size)[:, skipped:]

    def _begin(self, call: Call) -> None:
        """Plans the forward pass for every layer. A refusal leaves the cache as it was."""
        (batch, _, tokens, _), past = call.states.keys.shape, self.get_seq_length()
        if past and batch != len(self._real):
            raise ValueError(
                f"this FP4Cache holds {len(self._real)} sequences, and the step has {batch}; call reset(), "
                "or batch_repeat_interleave() to continue each in several beams or samples"
            )
        real = call.mask.real_tokens(batch, past + tokens)
        if past and not np.array_equal(real[:, :past], self._real):
            raise refusal("changing the mask of cached tokens", "pass their attention_mask as it was, padding included")
        cached, new = real[:, :past].sum(1), real[:, past:].sum(1)
        rows = np.argsort(new, kind="stable")[np.count_nonzero(new == 0) :]  # the decode kernel takes leading ones
        places = None if new.min() == tokens else (rows[:, None] * tokens + np.arange(tokens))[real[rows, past:]]
        with self._changing():
            if batch != len(self._real):
                self._rearrange(np.zeros(batch, np.int64))
            self._steps, self._real_after = [], real
            for group in self._groups:
                if not self._records_past:
                    group.release(cached)
                with _running_on(group.device):
                    planned = group.plan(cached, new, rows) if len(rows) else None
                self._steps.append(_Step(planned, None if places is None else upload(places, group.device)))


class _PagedLayer(CacheLayerMixin):
    """An attention layer's place in the cache's list. Its tokens lie in a `PageGroup`."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def _use_the_cache(self, *_: Any, **__: Any) -> Any:
        raise refusal("reading or writing one layer of an FP4Cache", "call the cache's own methods")

    def _left_to_the_cache(self, *_: Any) -> None:
        pass

    lazy_initialization = update = get_mask_sizes = get_seq_length = _use_the_cache
    crop = reorder_cache = batch_repeat_interleave = batch_select_indices = _left_to_the_cache

    def get_max_length(self) -> int:
        return -1


def _layers_for(model: Any) -> list[Any]:
    """A hybrid's recurrent layers keep their own state."""
    _check_model(model)
    layers = DynamicCache(config=model.config).layers
    for layer in layers:
        if isinstance(layer, CacheLayerMixin) and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise refusal(f"models whose cache has a {type(layer).__name__}")
    return [_PagedLayer() if isinstance(layer, CacheLayerMixin) else layer for layer in layers]


def _check_model(model: Any) -> None:
    if not hasattr(model, "config"):
        raise TypeError(f"FP4Cache takes the model itself, not a {type(model).__name__}")
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise refusal("encoder-decoder models with FP4Cache")
    if getattr(config, "attention_chunk_size", None):
        raise refusal("chunked local attention with FP4Cache")
    if config._attn_implementation != IMPLEMENTATION:
        raise ValueError(
            f'FP4Cache needs our attention; load the model with attn_implementation="{IMPLEMENTATION}", '
            f'or call model.set_attn_implementation("{IMPLEMENTATION}")'
        )


def _storages(holder: Any, seen: set[int]) -> Iterator[torch.UntypedStorage]:
    if isinstance(holder, torch.Tensor):
        yield holder.untyped_storage()
    elif id(holder) not in seen:
        seen.add(id(holder))
        named = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for member in holder if isinstance(holder, list | tuple) else named.values():
            yield from _storages(member, seen)


@contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current GPU. Only inference mode can write tensors that were made in either mode."""
    gpu = torch.cuda.device(device if device.type == "cuda" else -1)
    with gpu, torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield
