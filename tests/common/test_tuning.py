import pytest

from fp4_backend.cache.formats import HEAD_SIZES, PageFormat
from fp4_backend.common.device import DeviceInfo
from fp4_backend.dense.decode.plan import decode_settings

GPUS = [
    DeviceInfo("NVIDIA H200", (9, 0), 132, 227 << 10),
    DeviceInfo("NVIDIA H100 PCIe", (9, 0), 114, 227 << 10),
    DeviceInfo("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 << 10),
    DeviceInfo("NVIDIA L4", (8, 9), 58, 99 << 10),
]


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("head_size", HEAD_SIZES[:3])
def test_every_worker_is_resident(gpu, head_size):
    for query_rows in 1, 8, 9, 128:
        settings = decode_settings(gpu, head_size, query_rows)
        warps, spare = divmod(settings.workers, gpu.multiprocessors)
        assert (spare, settings.rows) == (0, 16 if query_rows > 8 and head_size < 256 else 8)
        assert 4 <= warps <= 65536 // (32 * settings.registers)
        assert warps * (settings.stages * PageFormat(head_size).tiles_bytes(32) + 1024) <= gpu.shared_memory_bytes


def test_a_gpu_is_known_by_a_word_of_its_name_and_others_take_the_h100s_settings():
    h200, h100, other = (
        decode_settings(DeviceInfo(name, (9, 0), 132, 227 << 10), 64, 8)
        for name in ("NVIDIA H200 NVL", "NVIDIA H100 80GB HBM3", "NVIDIA H2000")
    )
    assert h200 != h100 == other
