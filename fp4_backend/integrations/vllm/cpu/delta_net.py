"""PyTorch for Gated DeltaNet layers (Qwen3-Next, Qwen3.5), which vLLM runs on a CPU with compiled operations."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from fp4_backend.integrations.vllm import names


class _Sequence(NamedTuple):
    """One request's part of a step. A slot is a row of the layer's two caches, and 0 stands for none."""

    tokens: torch.Tensor
    slot: int
    accepted: int  # how many of the last step's drafts were
    first_state: int
    saved_states: dict[int, int]  # the slot for the state after so many tokens
    are_drafts: bool


def run_layer(
    layer: Any, step: Any, rows: torch.Tensor, beta: torch.Tensor, decay: torch.Tensor, out: torch.Tensor, *sizes: int
) -> None:
    """`rows` holds each token's queries, keys and values before their convolution."""
    histories, states = layer.kv_cache[:2]
    histories = histories.transpose(1, 2) if names.is_conv_state_dim_first() else histories  # [slot, token, channel]
    weight, bias = layer.conv1d.weight.flatten(1).float(), layer.conv1d.bias
    reach, beta = weight.shape[1] - 1, beta.float().sigmoid()
    decay = (-layer.A_log.float().exp() * functional.softplus(decay.float() + layer.dt_bias)).exp()
    for tokens, slot, accepted, first_state, saved_states, are_drafts in _sequences(step, len(rows)):
        history, state = histories[slot, accepted : accepted + reach], states[first_state].float()
        if not first_state:
            history, state = torch.zeros_like(history), torch.zeros_like(state)
        window = torch.cat([history, rows[tokens].to(history.dtype)])
        mixed = (window.float().unfold(0, reach + 1, 1) * weight).sum(-1) + (0 if bias is None else bias)
        query, key, value = (part[0] for part in layer.rearrange_mixed_qkv(functional.silu(mixed)))
        group = value.shape[1] // key.shape[1]
        query, key = (functional.normalize(part, dim=-1).repeat_interleave(group, 1) for part in (query, key))
        for done, token in enumerate(tokens.tolist()):
            state = state * decay[token, :, None, None]  # [head, value dim, key dim]
            error = (value[done] - (state * key[done, :, None]).sum(-1)) * beta[token, :, None]
            state = state + error[..., None] * key[done, :, None]
            out[token] = (state * query[done, :, None]).sum(-1) * key.shape[-1] ** -0.5
            if saved := saved_states.get(done + 1):
                states[saved] = state
                if not are_drafts:
                    histories[saved, :reach] = window[done + 1 : done + 1 + reach]
        if are_drafts:  # the next step starts within these, behind the last that was accepted
            histories[slot, : len(window) - 1] = window[1:]


def _sequences(step: Any, count: int) -> Iterator[_Sequence]:
    everything = torch.arange(count)
    is_mixed = step.num_spec_decodes and step.num_decodes + step.num_prefills
    for request in range(step.num_spec_decodes):
        start, stop = step.spec_query_start_loc[request : request + 2].tolist()
        slots, accepted = step.spec_state_indices_tensor[request].tolist(), int(step.num_accepted_tokens[request]) - 1
        tokens = (step.spec_token_indx if is_mixed else everything)[start:stop]
        if start < stop:
            yield _Sequence(tokens, slots[0], accepted, slots[accepted], dict(enumerate(slots, 1)), True)
    for request in range(step.num_decodes + step.num_prefills):
        start, stop = step.non_spec_query_start_loc[request : request + 2].tolist()
        slot = int(step.non_spec_state_indices_tensor[request])
        resumes = step.has_initial_state is None or step.has_initial_state[request]
        saved = {stop - start: slot}
        if (checkpoint := getattr(step, "checkpoint", None)) is not None:  # for the prefix cache
            saved = {checkpoint.offsets[request]: int(checkpoint.state_indices[request])} | saved
        if start < stop:
            tokens = (step.non_spec_token_indx if is_mixed else everything)[start:stop]
            yield _Sequence(tokens, slot, 0, slot if resumes else 0, saved, False)
