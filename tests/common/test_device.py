import pytest

from fp4_backend.common.device import CPU, DeviceInfo, KernelChoice, choose_kernels


def gpu(*capability):
    return DeviceInfo("a GPU", capability, 100, 99 << 10)


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_the_tuned_decode_is_chosen_from_ampere_up(capability):
    assert choose_kernels(gpu(*capability)).decode == "gluon"
    assert choose_kernels(gpu(*capability), "triton") == KernelChoice("triton", "triton")


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_the_tuned_prefill_is_chosen_on_hopper_alone(capability):
    assert choose_kernels(gpu(*capability)).prefill == ("gluon" if capability == (9, 0) else "triton")


def test_the_cpu_takes_the_reference_unless_asked():
    assert choose_kernels(CPU) == KernelChoice("reference", "reference")
    assert choose_kernels(CPU, "triton") == KernelChoice("triton", "triton")


def test_an_older_gpu_is_refused():
    with pytest.raises(ValueError, match=r"sm_75\) is too old; use a GPU of sm_80"):
        choose_kernels(gpu(7, 5))
