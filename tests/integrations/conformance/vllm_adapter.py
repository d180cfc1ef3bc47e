from contextlib import contextmanager

from tests.integrations.conformance.session import NEW_TOKENS
from tests.integrations.features.checkpoints import VOCABULARY
from tests.integrations.features.scenarios import generate, running


class VllmEngine:
    def __init__(self, llm):
        self.llm = llm

    def generate(self, prompts, samples=1):
        assert self.llm.reset_prefix_cache()
        return self._answer(prompts, samples)[0]

    def go_on(self, prompt):
        (answer,), cached = self._answer([prompt], 1)
        return answer, cached

    def token_bytes(self):
        return self.llm.collective_rpc(_token_bytes)[0]

    def load_weights(self, folder):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def _answer(self, prompts, samples):
        sampling = {"n": samples, "temperature": float(samples > 1), "seed": 0}
        outputs = generate(self.llm, prompts, max_tokens=NEW_TOKENS, logprobs=VOCABULARY, **sampling)
        answers = [
            {
                "prompt": output.prompt_token_ids,
                "tokens": list(answer.token_ids),
                "logprobs": [[step[token].logprob for token in range(VOCABULARY)] for step in answer.logprobs],
            }
            for output in outputs
            for answer in output.outputs
        ]
        return answers, outputs[0].num_cached_tokens


def _token_bytes(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return max(layer.kv_cache[0, 0, 0].nbytes for layer in layers)  # [block, KV head, token, byte]


@contextmanager
def start(folder):
    with running(folder) as llm:
        yield VllmEngine(llm)
