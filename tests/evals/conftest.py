import pytest
from transformers import AutoTokenizer

from fp4_backend.integrations.vllm.tools.local import ModelFacts
from tests.models import MODEL


@pytest.fixture(scope="session")
def model():
    return ModelFacts(8192, "bfloat16", AutoTokenizer.from_pretrained(MODEL))
