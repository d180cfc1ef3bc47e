import json

import pytest

from fp4_backend.integrations.vllm.tools.redaction import Redactor

SECRET = "t0p-5ecret"


@pytest.mark.parametrize(
    "arguments",
    [
        {"hf_token": SECRET},
        {"model_loader_extra_config": {"tensorizer": {"s3_secret_access_key": SECRET, "s3_access_key_id": SECRET}}},
        {"stores": [{"host": "a"}, {"Password": SECRET}]},
        {"apiKey": SECRET, "api_keys": [SECRET], "accessToken": SECRET, "db_pass": SECRET, "TOKEN_2": SECRET},
        {"auth": {"user": SECRET}, "headers": {"X-Custom": SECRET}},
        {"pairs": [["Authorization", f"Bearer {SECRET}"]]},
        {"env": [{"name": "HF_TOKEN", "value": SECRET}]},
        {"flags": ["--port", "1", "--api-key", SECRET]},
        {"command": f"proxy --port 1 --api-key {SECRET}"},
        {"store": f"redis://:{SECRET}@cache.example:6379/0"},
        {"store": f"https://{SECRET}@git.example/a"},
        {"store": f"https://me:a/b@{SECRET}@git.example/a"},
        {"weights": {f"s3://me:{SECRET}@bucket.example": 1}},
        {"tokenizer": f"https://files.example/a?v=1&X-Amz-Signature={SECRET}"},
        {"connection": f"AccountName=me;AccountKey={SECRET};"},
        {"nested": json.dumps({"client_secret": SECRET})},
    ],
)
def test_a_secret_leaves_the_arguments_and_the_errors_that_quote_them(arguments):
    redactor = Redactor(arguments)
    assert SECRET not in json.dumps(redactor.arguments)
    assert list(redactor.arguments) == list(arguments)
    assert SECRET not in redactor.hide(f"cannot use {arguments}")


def test_harmless_arguments_stay():
    arguments = {
        "max_num_batched_tokens": 512,
        "long_prefill_token_threshold": 64,
        "tokenizer": "https://files.example:8443/tokenizer?revision=main",
        "tokenizer_mode": "auto",
        "hf_token": True,
        "hf_overrides": {"num_key_value_heads": 2, "eos_token_id": [1], "pad_token": "<p>", "num_experts_per_token": 2},
        "compilation_config": {"pass_config": {"sp_min_token_num": 8}, "custom_ops": ["none", "+rms_norm"]},
        "additional_config": {"fp4_backend": {"ring_tokens": 64, "refit_keys": "off", "residual_planes": "both"}},
    }
    assert Redactor(arguments).arguments == arguments


def test_a_secret_is_found_as_errors_spell_it_and_a_short_one_only_as_a_word():
    redactor = Redactor(
        {"password": "a\\b  c@d", "api_key": 1234, "url": "redis://me:p%40ss@host"}, "s3://me:pw@bucket"
    )
    assert redactor.arguments == {"password": "hidden", "api_key": "hidden", "url": "redis://hidden@host"}
    message = "'a\\\\b  c@d' a\\b c@d 1234 12345 p@ss pw upward"
    assert redactor.hide(message) == "'hidden' hidden hidden 12345 hidden hidden upward"
