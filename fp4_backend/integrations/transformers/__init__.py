"""The cache in Transformers. Importing this registers `attn_implementation="fp4_stream"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from fp4_backend.integrations.transformers.attention import attention
from fp4_backend.integrations.transformers.cache import FP4Cache
from fp4_backend.integrations.transformers.masks import make_mask
from fp4_backend.integrations.transformers.refusals import IMPLEMENTATION

__all__ = ["FP4Cache"]

AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
