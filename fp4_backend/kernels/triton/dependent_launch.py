"""Programmatic dependent launch, by which a kernel may start while the one before it runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """The next kernel may start only after the wait, so that it can read at once what came before this one."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
