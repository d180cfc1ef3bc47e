"""The fixed probe that scales are measured on. Its text has prose, sums, code, a tool call and several languages."""

import random
from collections.abc import Callable
from pathlib import Path

SEQUENCES = 4
SEQUENCE_TOKENS = 128  # fits one step of nearly any engine, so that all measure the same scales
_LEAST_DISTINCT_TOKENS = 16


def probe_sequences(
    encode: Callable[[str], list[int]] | None, vocabulary: int, first_token: int | None, most_tokens: int
) -> list[list[int]]:
    """`first_token` opens each. Random tokens stand in where there is no tokenizer for the text."""
    tokens = encode(Path(__file__).with_name("probe.txt").read_text(encoding="utf-8")) if encode else []
    if len(set(tokens)) < _LEAST_DISTINCT_TOKENS or max(tokens) >= vocabulary:
        # A vocabulary lists common tokens first, after its bytes and markers.
        draw = random.Random(0).random
        tokens = [int(vocabulary ** (0.45 + 0.55 * draw())) for _ in range(SEQUENCES * SEQUENCE_TOKENS)]
    opening = [first_token] if isinstance(first_token, int) and 0 <= first_token < vocabulary else []
    starts = [len(tokens) * part // SEQUENCES for part in range(SEQUENCES)]
    return [(opening + tokens[start:] + tokens[:start])[: min(SEQUENCE_TOKENS, most_tokens)] for start in starts]
