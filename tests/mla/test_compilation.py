"""Sparse MLA's kernel, and the kernels of a shard of 256-dim latents, compile with no GPU present."""

import json

import pytest

from tests.compile_kernels import SHARED_MEMORY
from tests.test_compilation import CORES, compile_in_a_process


def kernels_of(capability, *mode):
    process = compile_in_a_process((capability, 16, "latent", *mode))
    assert process.returncode == 0, process.stderr[-4000:]
    kernels = json.loads(process.stdout)
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    return kernels


@pytest.mark.parametrize("capability", [90] if CORES < 4 else list(SHARED_MEMORY))
def test_sparse_mla(capability):
    name = "sparse_latent_kernel" if capability == 90 else "portable_sparse_latent_kernel"
    kernels = kernels_of(capability, "sparse", name, "latent_lists_kernel", "latent_residuals_kernel")
    assert len(kernels) == 4  # lists are made with the step's own residuals, and without
    assert all(kernel["products"] if kernel["name"] == name else not kernel["stack"] for kernel in kernels)


@pytest.mark.skipif(CORES < 4, reason="the interpreter runs these kernels, and compiling them takes 20 s")
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_a_shard_of_small_latents(capability):
    names = {kernel["name"] for kernel in kernels_of(capability, "shard")}
    assert "portable_latent_kernel" in names
    assert "latent_decode_kernel" not in names
