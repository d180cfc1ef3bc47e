"""Shares of a request's pages, as they are written on the command line."""

import math
from fractions import Fraction

from fp4_backend.options import Options

_MAX_DENOMINATOR = 64


def parse_share(text: str) -> float:
    above, slash, below = text.strip().partition("/")
    try:
        share = float(above[:-1]) / 100 if above.endswith("%") and not slash else float(above)
        share /= float(below) if slash else 1
    except (ValueError, ZeroDivisionError):
        share = math.nan
    if not 0 < share <= 1:
        raise ValueError(f"{text!r} is not a share above 0 and up to 1; write it like 1/8, 0.125 or 12.5%")
    return share


def write_share(share: float) -> str:
    fraction = Fraction(share).limit_denominator(_MAX_DENOMINATOR)
    return str(fraction) if float(fraction) == share else f"{share:.4g}"


def sparse_preset() -> Options:
    return Options.parse({"preset": "sparse"})


def preset_share() -> float:
    return float(sparse_preset().sparse_share)
