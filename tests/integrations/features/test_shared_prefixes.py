"""Requests that read their common pages together, in the steps that vLLM schedules."""

import pytest

from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_mla_model, save_model
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

SHARING = {"additional_config": {"fp4_backend": {"kernels": "auto" if HAS_GPU else "triton"}}}


@pytest.mark.parametrize("latent", [False, True], ids=["dense", "latent"])
def test_a_group_and_a_stranger(beside_transformers, tmp_path, latent):
    """Hopper's latent kernel gains from 16 heads, and the portable one from fewer."""
    model = save_mla_model(tmp_path, 16 if HAS_GPU else 4) if latent else save_model(tmp_path)
    report = beside_transformers(model, SHARING, scenarios.answer_in_a_group)
    assert [0, 2, 2, 2, 2, 2] in [sorted(step)[-6:] for step in report["shared_pages"]]
    assert bool(report["twins"]) == HAS_GPU
