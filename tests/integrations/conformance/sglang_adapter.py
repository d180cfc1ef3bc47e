from contextlib import contextmanager

from tests.integrations.sglang.serving import running


class SglangEngine:
    def __init__(self, engine):
        self.engine = engine

    def generate(self, prompts, samples=1):
        assert self.engine.flush_cache().success
        return self.engine.answer([prompt for prompt in prompts for _ in range(samples)], float(samples > 1))

    def go_on(self, prompt):
        (answer,) = self.engine.answer([prompt])
        return answer, answer["cached"]

    def token_bytes(self):
        return self.engine.inspect()["token_bytes"]

    def load_weights(self, folder):
        success, message, *_ = self.engine.update_weights_from_disk(folder)
        assert success, message


@contextmanager
def start(folder):
    with running(folder) as engine:
        yield SglangEngine(engine)
