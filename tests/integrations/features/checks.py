import pytest

from fp4_backend.integrations.vllm import names
from tests.models import HAS_GPU

needs_0_36 = pytest.mark.skipif(names.is_older_than("0.36"), reason="needs vLLM 0.36")


def acceptance(report):
    return report["counters"]["spec_decode_num_accepted_tokens"] / report["counters"]["spec_decode_num_draft_tokens"]


def assert_fast_path(report, width=1):
    """The ring held every layer's latest tokens. On a GPU, the tuned kernel decoded `width` queries in a CUDA graph."""
    for worker in report["workers"]:
        assert set(worker["ring_hits"].values()) == {1}, worker["ring_hits"]
        assert not HAS_GPU or width in worker["captured_widths"]
    assert not HAS_GPU or "gluon decode" in report["log"]
