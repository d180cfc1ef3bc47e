"""Compiles every kernel for a named GPU, with none present, and prints what each one needs as JSON.

    python -m tests.compile_kernels CAPABILITY HEAD_SIZE[/VALUE_SIZE] [plain] [sparse | keys | both | native | cascade]
    python -m tests.compile_kernels 90 128 eight_bit
    python -m tests.compile_kernels CAPABILITY HEADS latent [sparse | shard | cascade]

The real launchers run, through the warm-up, so the variants are those that serving would use.
Further arguments such as decode_kernel name the only kernels to compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fp4_backend import AttentionLayer, LatentAttentionLayer
from fp4_backend.common.background import await_kernels
from fp4_backend.common.device import DeviceInfo
from fp4_backend.mla.shards import Shard
from fp4_backend.mla.sparse import SparseLatentLayer
from fp4_backend.warm_up import warm_up

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    needs = {"shared": kernel.metadata.shared, "registers": int(registers), "stack": int(stack)}
    products = sorted(set(re.findall(r"\b(?:tcgen05\.mma|wgmma\.mma_async|mma\.sync)\S*", kernel.asm["ptx"])))
    before, waits, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
    needs["copies_before_waiting"] = bool(waits and re.search(r"cp\.async\.(ca|cg|bulk)", before))
    return {"name": kernel.name, **needs, "products": products, "register_cap": kernel.metadata.maxnreg}


def compile_all(
    capability,
    size,
    value_size=None,
    *,
    plain,
    sparse,
    residual_planes,
    native,
    latent,
    shard,
    cascade,
    eight_bit,
    only,
):
    device = DeviceInfo(f"sm_{capability}", divmod(capability, 10), 132, SHARED_MEMORY[capability])
    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        if not only or self.__name__ in only:
            compiled.append(run(self, *args, grid=grid, warmup=warmup, **options))

    features = {} if plain else {"soft_cap": 30.0, "sinks": torch.zeros(32)}
    if eight_bit:
        features.pop("soft_cap", None)
    elif not (plain or sparse or residual_planes or native or cascade):
        features["alibi_slopes"] = torch.ones(32)
    elif sparse:  # the variants that give a log-sum-exp
        features["both_ways"] = True
    options = {"preset": "sparse" if sparse else "native" if native else "accurate" if residual_planes else "default"}
    options |= {"residual_planes": residual_planes} if residual_planes else {}
    options["share_prefixes"] = cascade
    options["prefill_bits"] = 8 if eight_bit else 16
    scales = {"smoothing": torch.ones(8, size), "value_smoothing": torch.ones(8, value_size or size)}
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("fp4_backend.common.device.describe", return_value=device),
    ):
        if latent:
            dims, kind = 256 if shard else 512, SparseLatentLayer if sparse else LatentAttentionLayer
            latents = {"latent_size": dims, "smoothing": torch.ones(dims), "mean": torch.ones(dims)}
            latents["options"] = {"share_prefixes": cascade}
            kind(size, scale=1, max_requests=256, shard=Shard(0, 1 + shard), **latents).warm_up(torch.bfloat16)
        else:
            layer = AttentionLayer(
                32, 8, size, max_requests=256, options=options, value_size=value_size, **scales, **features
            )
            warm_up(layer, torch.bfloat16)
    await_kernels()
    return list({kernel.hash: kernel for kernel in compiled}.values())


if __name__ == "__main__":
    planes = next((planes for planes in ("keys", "both") if planes in sys.argv), None)
    modes = {
        mode: mode in sys.argv for mode in ("plain", "sparse", "native", "latent", "shard", "cascade", "eight_bit")
    }
    only = [name for name in sys.argv if name.endswith("_kernel")]
    kernels = compile_all(
        int(sys.argv[1]), *map(int, sys.argv[2].split("/")), residual_planes=planes, only=only, **modes
    )
    print(json.dumps([resources(kernel) for kernel in kernels]))
