import pytest

from fp4_backend.config import Options, cpu_mode_requested


def test_options_have_defaults_and_ignore_the_case_of_values():
    assert Options.parse({}) == Options("default", "auto", 32)
    assert Options.parse({"kernels": "Triton", "ring_tokens": 64}) == Options("default", "triton", 64)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kernel": "triton"}, "unknown fp4_backend option 'kernel'; valid options: preset, kernels, ring_tokens"),
        ({"preset": "sparse"}, "preset='sparse' is not supported; valid values: 'default'"),
        ({"kernels": ["auto"]}, "valid values: 'auto', 'triton'"),
        ({"ring_tokens": 32.0}, "valid values: 32, 64"),
        ("default", "must be a mapping of options, not 'default'; valid options: preset"),
    ],
)
def test_bad_options_are_refused_with_the_valid_ones(given, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(given)


@pytest.mark.parametrize(("value", "requested"), [("1", True), (" TRUE", True), ("0", False), ("", False)])
def test_cpu_mode_switch(monkeypatch, value, requested):
    monkeypatch.setenv("FP4_BACKEND_CPU", value)
    assert cpu_mode_requested() is requested


def test_an_unclear_cpu_mode_switch_is_refused(monkeypatch):
    monkeypatch.setenv("FP4_BACKEND_CPU", "maybe")
    with pytest.raises(ValueError, match="set it to 1 or 0"):
        cpu_mode_requested()
