from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM

from fp4_backend.integrations.transformers import FP4Cache
from tests.integrations.conformance.session import NEW_TOKENS
from tests.integrations.transformers.tiny import DEVICE, feed, generate, tokens


class TransformersEngine:
    def __init__(self, folder, options):
        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="fp4_stream").to(DEVICE)
        self.model.generation_config.eos_token_id = None
        self.cache = FP4Cache(self.model, options)

    def generate(self, prompts, samples=1):
        self.cache.reset()
        return self._answer(prompts, samples)

    def go_on(self, prompt):
        cached = self.cache.get_seq_length()
        return self._answer([prompt], 1)[0], cached

    def token_bytes(self):
        sizes, config = [], self.model.config
        for length in 128, 256:
            feed(self.model, tokens(1, length), length, cache := FP4Cache(self.model))
            sizes.append(cache.nbytes)
        return (sizes[1] - sizes[0]) / (128 * config.num_hidden_layers * config.num_key_value_heads)

    def load_weights(self, folder):
        self.model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict())

    def _answer(self, prompts, samples):
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
        settings = {"do_sample": samples > 1, "num_return_sequences": samples, "prefill_chunk_size": 100}
        result = generate(
            self.model, ids, self.cache, NEW_TOKENS, attention_mask=ids > 0, output_logits=True, **settings
        )
        found = result.sequences[:, width:].tolist(), torch.stack(result.logits, 1).log_softmax(-1).tolist()
        return [
            {"prompt": prompts[row // samples], "tokens": new, "logprobs": logprobs}
            for row, (new, logprobs) in enumerate(zip(*found, strict=True))
        ]


@contextmanager
def start(folder, options=None):
    yield TransformersEngine(folder, options)
