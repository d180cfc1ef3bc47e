from importlib.util import find_spec

import pytest

from tests.integrations.forks import Engines
from tests.models import engine_environment


@pytest.fixture(scope="session")
def start_engines(tmp_path_factory):
    started = []

    def start(engine="vllm"):
        in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        started.append(Engines(tmp_path_factory.mktemp("engines"), engine_environment(**in_process), engine))
        return started[-1]

    yield start
    for engines in started:
        engines.close()


@pytest.fixture(scope="session")
def engines(start_engines):
    return start_engines()


@pytest.fixture(scope="session")
def sglang_engines(start_engines):
    if not find_spec("sglang"):
        pytest.skip("needs SGLang, which scripts/test-sglang installs")
    return start_engines("sglang")
