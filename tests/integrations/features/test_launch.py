"""What becomes of a launch command with the flag added, before any engine starts."""

import shutil

import pytest
import torch

from fp4_backend.smoothing.calibration import Calibration
from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_config, save_mla_model, save_model, with_large_values
from tests.integrations.features.test_connectors import connector, in_files
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine


def options(**given):
    return {"additional_config": {"fp4_backend": given}}


def drafts(count):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": count, "prompt_lookup_max": 2}}


ADAPTED = {
    "fp8": ({"kv_cache_dtype": "fp8", "block_size": 16}, 64),
    "bfloat16": ({"kv_cache_dtype": "bfloat16", "block_size": 128}, 128),
    "turboquant": ({"kv_cache_dtype": "turboquant_4bit_nc", "block_size": 96}, 128),
    "a wide draft": (
        {"speculative_config": {"method": "draft_model", "model": "wide", "num_speculative_tokens": 2}},
        64,
    ),
}
REFUSED = {
    "several": (
        {
            "max_num_seqs": 20000,
            "max_num_batched_tokens": 20000,
            "dtype": "float32",
            "kv_cache_dtype_skip_layers": ["0,1"],
        }
        | options(ring_tokens=7)
        | connector("ExampleConnector"),
        ["ring_tokens=7", "--dtype bfloat16", "with spaces between", "at most 16384", "ExampleConnector"],
    ),
    "drafts": (drafts(49), ["at most 48"]),
    "sparse drafts": (
        drafts(8) | options(preset="sparse"),
        ["sparse attention with 8 speculative tokens; use at most 7"],
    ),
    "fast prefill": ({"kv_sharing_fast_prefill": True}, ["--kv-sharing-fast-prefill"]),
    "near misses": (
        {"additional_config": {"fp4-backend": {}, "FP4_STREAM": {}, "fp_backend": {}, "preset": "", "gdn_backend": 1}},
        ["'fp4-backend'", "'FP4_STREAM'", "'fp_backend'", "'preset'"],
    ),
    "no file": (options(smoothing="none.safetensors"), ["cannot use the calibration file"]),
    "dummies": (in_files("pages") | {"load_format": "dummy"}, ['set the option "smoothing" to "off"']),
    "wide heads": ({"model": "wide"}, ["head size 640"]),
    "odd chunks": ({"model": "chunked"}, ["chunks of 96, only multiples of 64"]),
    "skipped MLA": ({"model": "mla", "kv_cache_dtype_skip_layers": ["0"]}, ["skip-layers for MLA"]),
    "DFlash": (
        {"speculative_config": {"method": "dflash", "model": "dflash", "num_speculative_tokens": 2}},
        ["non-causal attention"],
    ),
    "MLA": (
        {"model": "mla"} | options(preset="accurate", smoothing="1.safetensors"),
        ["for MLA; use the default preset", "calibration files for MLA"],
    ),
}
OFFLOADING = connector("OffloadingConnector")
SAME_PAGES = {
    "plain": {},
    "moved": {"model": "copy"},
    "other limits": {"max_num_batched_tokens": 256, "max_model_len": 200, "max_num_seqs": 2},
}
OTHER_PAGES = {
    "other weights": {"model": "stretched"},
    "a shorter probe": {"max_num_batched_tokens": 64, "max_num_seqs": 2},
    "unsmoothed": options(smoothing="off"),
    "a file": options(smoothing="1.safetensors"),
    "another file": options(smoothing="2.safetensors"),
    "one rank": {"model": "mla"},
}


@pytest.fixture(scope="module")
def configured(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    shutil.copytree(save_model(folder / "model"), folder / "copy")
    with_large_values(save_model(folder / "stretched"))
    save_config(folder / "wide", head_dim=640)
    save_config(folder / "chunked", "llama4_text", attention_chunk_size=96)
    masked = {"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0]}}
    save_config(folder / "dflash", "qwen3", architectures=["DFlashDraftModel"], **masked)
    save_mla_model(folder / "mla")
    for scale in 1, 2:
        Calibration("model", "digest", {"layer": torch.full((2, 64), float(scale))}).save(
            folder / f"{scale}.safetensors"
        )
    launches = {label: arguments for label, (arguments, _) in (ADAPTED | REFUSED).items()}
    identified = (
        SAME_PAGES | OTHER_PAGES | ({} if HAS_GPU else {"two ranks": {"model": "mla", "tensor_parallel_size": 2}})
    )
    launches |= {label: OFFLOADING | arguments for label, arguments in identified.items()}
    launches = {label: {"model": "model"} | arguments for label, arguments in launches.items()}
    return engines.run(scenarios.configure, folder=folder, launches=launches)


@pytest.mark.parametrize("label", ADAPTED)
def test_fp4_replaces_the_cache_type_and_blocks_grow_to_whole_pages(configured, label):
    assert (configured[label]["refusals"], configured[label]["cache"]) == ([], ["auto", ADAPTED[label][1]])


@pytest.mark.parametrize("label", REFUSED)
def test_all_refusals_come_together_with_their_remedies(configured, label):
    for reason, message in zip(configured[label]["refusals"], REFUSED[label][1], strict=True):
        assert message in reason


def test_the_identity_of_pages_names_the_weights_and_the_probe(configured):
    assert len({configured[label]["identity"] for label in SAME_PAGES}) == 1
    assert len({configured[label]["identity"] for label in ("plain", *OTHER_PAGES)}) == 1 + len(OTHER_PAGES)


@pytest.mark.skipif(HAS_GPU, reason="needs two workers, which the CPU mode has")
def test_the_identity_of_latent_pages_does_not_depend_on_the_ranks(configured):
    assert configured["one rank"]["identity"] == configured["two ranks"]["identity"]


def test_a_recipe_in_yaml_starts_with_the_flag_added(engines, agrees_with_stock, tmp_path):
    model, file = save_model(tmp_path / "model"), tmp_path / "recipe.yaml"
    file.write_text(
        "block-size: 16\nkv-cache-dtype: fp8\nattention-backend: FP4_STREAM\n"
        "additional-config: {fp4_backend: {smoothing: off}}\n"
    )
    report = engines.run(scenarios.serve_from_yaml, model=model, file=file)
    assert report["block_size"] == 64
    assert report["log"].count("replaces --kv-cache-dtype fp8 with FP4, and raises --block-size from 16 to 64.") == 1
    assert "has measured its scales" not in report["log"]
    agrees_with_stock(report, model)
