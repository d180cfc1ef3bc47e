"""The scale search in FP32. It wrote the pages whose digests are pinned, and is the measure of the one in FP16."""

from unittest import mock

from fp4_backend.cache.reference import quantize


def exact_search():
    """A context in which the reference uses it."""
    return mock.patch.object(quantize, "squared_errors", _squared_errors)


def _squared_errors(sizes, scales):
    misses = quantize.round_to_e2m1(sizes * scales.reciprocal()) * scales - sizes
    return quantize.pairwise_sum(misses * misses)
