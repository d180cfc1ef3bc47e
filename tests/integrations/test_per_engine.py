import weakref

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.per_engine import once_per_engine


class Loaded:
    pass


def test_work_is_done_once_for_an_engine_and_freed_with_it():
    load = once_per_engine(lambda config, path: Loaded())
    first, second = (object.__new__(names.VllmConfig) for _ in range(2))
    assert load(first, "a") is load(first, "a") is not load(second, "a")
    assert load(first, "a") is not load(first, "b")
    kept = weakref.ref(load(first, "a"))
    del first
    assert kept() is None
