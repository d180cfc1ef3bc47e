"""Around the steps in which SGLang resolves its arguments, in the caller's process and before any weights load."""

import logging
from collections.abc import Callable
from typing import Any

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.sglang import names, support
from fp4_backend.integrations.sglang.settings import NAME
from fp4_backend.integrations.shared.refusals import refuse
from fp4_backend.options import BACKEND_NAME

logger = logging.getLogger(__name__)

# SGLang would take up to 4096, and each costs half a page of recent residuals.
MAX_REQUESTS = 1024
# SGLang holds these to a list of its own backends that compute windows or sinks.
_WITH_A_LIST = ("GptOssForCausalLM", "Exaone4ForCausalLM", "ExaoneMoEForCausalLM", "ExaoneMoeForCausalLM")

Step = Callable[[Any], None]


def adapt(arguments: Any, step: Step) -> None:
    """Refuses early, as SGLang's own checks would stop at the first fault, and name its own backends."""
    settings, model = names.resolving_view(arguments), names.model_config_of(arguments)
    refuse(support.refusals(settings, model))
    if settings.page_size not in (None, PAGE_TOKENS):
        logger.warning("%s changes --page-size from %d to %d.", BACKEND_NAME, settings.page_size, PAGE_TOKENS)
    if settings.kv_cache_dtype != "auto":
        logger.warning("%s replaces --kv-cache-dtype %s with FP4.", BACKEND_NAME, settings.kv_cache_dtype)
    _declare(arguments, page_size=PAGE_TOKENS, kv_cache_dtype="auto", speculative_draft_kv_cache_dtype=None)
    if support.is_latent(model):  # in a graph, SGLang would absorb the projections into a prompt's queries too
        _declare(arguments, disable_prefill_cuda_graph=True)
    step(arguments)


def pass_for_stock(arguments: Any, step: Step) -> None:
    if names.model_config_of(arguments).hf_config.architectures[0] not in _WITH_A_LIST:
        return step(arguments)
    _declare(arguments, attention_backend="triton", prefill_attention_backend=None, decode_attention_backend=None)
    step(arguments)
    return _declare(arguments, attention_backend=NAME)


def finish(arguments: Any, step: Step) -> None:
    """Checks again, since SGLang turns features on for some models."""
    step(arguments)
    settings = names.resolving_view(arguments)
    refuse([*support.refusals(settings, names.model_config_of(arguments)), *support.resolved_refusals(settings)])
    if settings.max_running_requests is None:
        _declare(arguments, max_running_requests=MAX_REQUESTS)


def _declare(arguments: Any, **fields: Any) -> None:
    names.declare_resolution(arguments, NAME, **fields)
