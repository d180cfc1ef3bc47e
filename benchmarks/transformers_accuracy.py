"""KL on prose through Transformers, of FP4Cache from DynamicCache. As in `fp4-backend eval`, every token is decoded."""

import json
from dataclasses import asdict
from typing import Any

import torch
from engines import parse_samples
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache

from fp4_backend.evals.figures import drift_figures, measure_drift
from fp4_backend.integrations.transformers import FP4Cache
from fp4_backend.integrations.vllm.tools.replay import Predictions

LISTED_TOKENS = 256


@torch.inference_mode()
def predict(model: Any, cache: Any, samples: torch.Tensor) -> list[Predictions]:
    """The logits are FP32, as `eval`'s are, since rounding them would add to the KL."""
    tokens, logprobs, head = [], [], model.get_output_embeddings().weight.float()
    for position in range(1, samples.shape[1]):
        hidden = model.base_model(samples[:, [position - 1]], cache=cache).last_hidden_state
        step = (hidden[:, -1].float() @ head.T).log_softmax(-1)
        tokens.append(torch.cat([samples[:, [position]], step.topk(LISTED_TOKENS).indices], 1))
        logprobs.append(step.gather(1, tokens[-1]))
    return list(map(Predictions, *(torch.stack(steps, 1).cpu().numpy() for steps in (tokens, logprobs))))


def main() -> None:
    name, samples = parse_samples(__doc__, samples=16, length=4096)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="sdpa").to(device)
    texts = torch.tensor(samples, device=device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would plan anew for every length
        answers = {"bf16": predict(model, DynamicCache(config=model.config), texts)}
    model.set_attn_implementation("fp4_stream")
    answers["fp4"] = predict(model, FP4Cache(model), texts)
    figures = drift_figures(measure_drift(answers))["fp4"]
    print(json.dumps({metric: asdict(estimate) for metric, estimate in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
