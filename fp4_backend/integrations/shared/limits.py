"""What the kernels ask of a model's heads and of its drafts."""

from dataclasses import replace

from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.mla.formats import LATENT_SIZES, ROPE_SIZE
from fp4_backend.options import RING_DEPTHS, Options
from fp4_backend.sparse.sparsity import MAX_GROUP

MLA_SIZES = " or ".join(f"{size} + {ROPE_SIZE}" for size in LATENT_SIZES)
_RECENT_TOKENS = 16  # the ring keeps at least these, however many drafts are rejected
MAX_DRAFT_TOKENS = RING_DEPTHS[-1] - _RECENT_TOKENS


def head_refusals(options: Options, group: int, has_alibi: bool) -> list[str]:
    """`group` is the number of query heads on one KV head."""
    reasons = []
    if has_alibi and options.goes_beyond_dense:
        reasons.append(refusal("sparse attention, repair or all-FP4 prefill with ALiBi", "use the default preset"))
    if options.sparse_share != "off" and group > MAX_GROUP:
        what = f"sparse attention for more than {MAX_GROUP} query heads on one KV head"
        reasons.append(refusal(what, 'use the default preset, or set sparse_share to "off"'))
    return reasons


def latent_refusals(options: Options) -> list[str]:
    what = "sparse attention, repair or all-FP4 prefill for MLA"
    return [refusal(what, "use the default preset")] if options.goes_beyond_dense else []


def latent_size_refusals(latent: int, rope: int) -> list[str]:
    fits = latent in LATENT_SIZES and rope == ROPE_SIZE
    return [] if fits else [refusal(f"MLA with {latent} + {rope} dims a token, only {MLA_SIZES}")]


def with_room_for_drafts(options: Options, drafts: int) -> Options:
    """With the ring deepened where they need it."""
    return replace(options, ring_tokens=RING_DEPTHS[-1]) if options.ring_tokens < _RECENT_TOKENS + drafts else options
