"""Scratch memory full of NaN, so that a kernel which reads what none wrote shows it."""

import torch

from fp4_backend.common.kernels.combine import Partials, allocate_partials
from fp4_backend.dense.prefill.distant.packing.kernel import allocate_scales
from fp4_backend.dense.prefill.workspace import allocate_workspace
from fp4_backend.dense.wide.ops import allocate_scratch


def poisoned_workspace(*arguments):
    return allocate_workspace(*arguments).fill_(torch.nan)


def poisoned_scales(*arguments):
    return allocate_scales(*arguments).fill_(torch.nan)


def poisoned_partials(*arguments):
    return Partials(*(part.fill_(torch.nan) for part in allocate_partials(*arguments)))


def poisoned_scratch(*arguments):
    scratch = allocate_scratch(*arguments)
    for part in *scratch[:3], *scratch.partials:
        part.fill_(torch.nan)
    return scratch
