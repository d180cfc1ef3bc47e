import torch

from fp4_backend.integrations.vllm.tools.requests import Predictions


def predict(logits, targets, top=256):
    """What an engine would report for these [token, vocabulary] logits."""
    tokens = torch.cat([torch.as_tensor(targets)[:, None], logits.topk(top).indices], 1)
    return Predictions(tokens.int().numpy(), logits.float().log_softmax(-1).gather(1, tokens).numpy())
