"""What a layer's weights say about its queries and keys.

Modules are run on probes, and their tensors left alone, as they may be fused, repacked or quantised.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.parents import parent_of
from fp4_backend.latent_format import ROPE_SIZE, ROW_SIZE
from fp4_backend.smoothing.scales import Channels, Rope, balance, first_local_head, scales_from_channels

_PROBE_ROWS = 512
_INPUT_NORMS = ("input_layernorm", "ln_1", "ln_attn", "attention_norm", "attn_norm", "self_attn_layer_norm")
_QUERY_NORMS = ("q_norm", "q_layernorm", "query_norm", "query_layernorm")
_KEY_NORMS = ("k_norm", "k_layernorm", "key_norm", "key_layernorm")


class UnreadableWeightsError(ValueError):
    pass


@dataclass(frozen=True)
class LayerShape:
    """One rank's part of an attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    rank: int = 0
    ranks: int = 1
    padding: int = 0  # the zeros behind each head in the cache

    def local(self, values: torch.Tensor, heads: int) -> torch.Tensor:
        """This rank's `heads` of values for all heads; values for one head apply to each."""
        values = values.reshape(-1, self.head_size)
        if len(values) == 1:
            return values.expand(heads, -1)
        first = first_local_head(len(values), heads, self.rank, self.ranks)
        return values[first : first + heads]


@torch.no_grad()
def scales_from_weights(block: nn.Module, shape: LayerShape, rope: Rope) -> torch.Tensor:
    """`block` holds the attention layer, its projections and its QK-norm."""
    _check_present(block, shape)
    projected = _read_projections(block, shape)
    norms = _find_norm(block, _QUERY_NORMS), _find_norm(block, _KEY_NORMS)
    if projected is None and None in norms:
        raise UnreadableWeightsError(f"{type(block).__name__} has no Q and K projection of a known layout")
    sides = []
    for side, (heads, norm) in enumerate(zip((shape.heads, shape.kv_heads), norms, strict=True)):
        ones = torch.ones(heads, shape.head_size, dtype=torch.float32, device="cpu")
        channels = projected[side] if projected else Channels(0 * ones, ones)
        if norm is not None:
            channels = channels.normalized(*(shape.local(part, heads) for part in _read_norm(norm, shape)))
        sides.append(channels)
    return scales_from_channels(sides[0], sides[1], rope)


@torch.no_grad()
def latent_scales_from_weights(block: Any, shape: LayerShape) -> torch.Tensor:
    """For an MLA layer. A channel's size comes from the down-projection and its norm, and its weight from the next."""
    _check_present(block, shape)
    down = getattr(block, "fused_qkv_a_proj", None) or block.kv_a_proj_with_mqa
    projected = _read_linear(down, _find_norm(parent_of(block), _INPUT_NORMS), shape)
    mean, variance = projected[:, None, -ROW_SIZE:-ROPE_SIZE]
    if not variance.any():
        raise UnreadableWeightsError("the down-projection answers a probe with zeros")
    latents = Channels(mean, variance).normalized(*_read_norm(block.kv_a_layernorm, shape))
    up = names.get_and_maybe_dequant_weights(block.kv_b_proj, shape.dtype)
    return balance(up.float().square().sum(0, keepdim=True).cpu(), latents.variance)


def find_rope(block: nn.Module | None, text_config: Any, head_size: int) -> Rope:
    """vLLM's own models hold a rotary layer. For Transformers', the configuration describes it."""
    child: Any
    for child in block.children() if block else ():
        if all(hasattr(child, name) for name in ("rotary_dim", "is_neox_style", "base")):
            return Rope.describe(head_size, child.rotary_dim, child.base, interleaved=not child.is_neox_style)
    settings = getattr(text_config, "rope_parameters", None)
    if not settings:
        return Rope.describe(head_size)
    settings = next((nested for nested in settings.values() if isinstance(nested, Mapping)), settings)
    rotary_size = int(head_size * settings.get("partial_rotary_factor", 1)) // 2 * 2
    turn = getattr(sys.modules[type(block).__module__], "rotate_half", None)
    interleaved = turn is not None and abs(turn(torch.arange(4, device="cpu"))[0].item()) == 1
    return Rope.describe(head_size, rotary_size, settings.get("rope_theta", 1e4), interleaved=interleaved)


def _check_present(block: nn.Module, shape: LayerShape) -> None:
    if any(parameter.device.type != shape.device.type for parameter in block.parameters()):
        raise UnreadableWeightsError("they are offloaded")


def _read_projections(block: nn.Module, shape: LayerShape) -> tuple[Channels, Channels] | None:
    sizes = [shape.heads * shape.head_size, shape.kv_heads * shape.head_size]
    fused = [child for child in block.children() if isinstance(child, names.QKVParallelLinear)]
    apart = [getattr(block, name, None) for name in ("q_proj", "k_proj")]
    linears: list[Any]
    # A block with its own split_qkv interleaves the heads of Q, K and V.
    if len(fused) == 1 and list(fused[0].output_partition_sizes[:2]) == sizes and not hasattr(block, "split_qkv"):
        linears = fused
    elif [getattr(linear, "output_partition_sizes", None) for linear in apart] == [[size] for size in sizes]:
        linears = apart
    else:
        return None
    input_norm = _find_norm(parent_of(block), _INPUT_NORMS)
    outputs = torch.cat([_read_linear(linear, input_norm, shape) for linear in linears], 1)
    queries, keys = (part.unflatten(1, (-1, shape.head_size)) for part in outputs[:, : sum(sizes)].split(sizes, 1))
    if not (queries[1].any() and keys[1].any()):
        raise UnreadableWeightsError("the Q or K projection answers a probe with zeros")
    return Channels(*queries), Channels(*keys)


def _read_linear(linear: Any, input_norm: nn.Module | None, shape: LayerShape) -> torch.Tensor:
    """The outputs' means and variances as [2, outputs], for independent inputs of the norm's sizes."""
    width = linear.input_size
    gain = torch.ones(width, dtype=torch.float32, device=shape.device)
    offset = torch.zeros_like(gain)
    if input_norm is not None and input_norm.weight.shape == (width,):
        gain, offset = (part.to(shape.device) for part in _read_norm(input_norm, shape))

    # The bias goes in apart: beside a large one, BF16 would round the weights away.
    zeros = torch.zeros(1, width, dtype=shape.dtype, device=shape.device)
    mean = linear.quant_method.apply(linear, zeros, linear.bias)[0].float()
    variance = torch.zeros_like(mean)
    for inputs in torch.arange(width, device=shape.device).split(_PROBE_ROWS):
        columns = linear.quant_method.apply(linear, nn.functional.one_hot(inputs, width).to(shape.dtype), None).float()
        mean += (columns * offset[inputs, None]).sum(0)
        variance += (columns * gain[inputs, None]).square().sum(0)
    return torch.stack([mean, variance]).cpu()


def _find_norm(holder: nn.Module | None, known_names: Iterable[str]) -> nn.Module | None:
    found = (getattr(holder, name, None) for name in known_names)
    return next((norm for norm in found if isinstance(getattr(norm, "weight", None), torch.Tensor)), None)


def _read_norm(norm: Any, shape: LayerShape) -> tuple[torch.Tensor, torch.Tensor]:
    """Gain and offset. Alternating signs are already normal, so they show a gain stored as w or as 1 + w."""
    signs = 1 - 2 * (torch.arange(norm.weight.numel(), device=shape.device) % 2).view(norm.weight.shape)
    answer = norm(torch.stack([signs, -signs]).to(shape.dtype))
    plus, minus = (answer[0] if isinstance(answer, tuple) else answer).float()
    return ((plus - minus) / 2 * signs).cpu(), ((plus + minus) / 2).cpu()
