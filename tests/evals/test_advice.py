"""The verdict of `eval`, on a pretended GPU whose engines find a chosen share of the answers."""

import json
import shlex

import numpy as np
import pytest

from fp4_backend.cli import main
from fp4_backend.evals import caches
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.integrations.vllm.tools.peers import LOW_BIT_CACHES
from fp4_backend.integrations.vllm.tools.replay import EngineRun
from fp4_backend.integrations.vllm.tools.requests import Predictions

ACCURATE, SPARSE = "fp4 preset=accurate", "fp4 preset=sparse"
TOKEN_BYTES = {"bf16": 512, "fp8": 256, "fp4": 154, ACCURATE: 226, SPARSE: 170}
QUICK = ("--tasks", "lookup", "--max-length", "2k", "--lookup-samples", "4")


def answer(request, is_right, logprob):
    tokens = np.tile(np.array([0, 0, 1] if is_right else [0, 1, 0], np.int32), (len(request.scored), 1))
    return Predictions(tokens, np.full(tokens.shape, logprob, np.float32), 1.0 if request.prefix else None)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, model):
    """`shares` has what an engine finds, by default 97%: a share, one for each length, or a failure's message."""
    monkeypatch.setattr(local, "prepare", lambda *_: {})
    monkeypatch.setattr(local, "describe_model", lambda *_: model)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    for module in local, caches:
        monkeypatch.setattr(module, "uses_gpu", lambda: True)

    def run(shares, *flags, logprobs=None, pages_read=0.3, status=0):
        started = {}

        def engines(jobs, **_):
            for label, job in jobs.items():
                _, started[label], requests, _ = job.args
                if isinstance(share := shares.get(label, 0.97), str):
                    yield label, ValueError(share)
                    continue
                hardness = np.random.default_rng(0).random(len(requests))
                answers = [
                    answer(
                        each, hard < (share(each.length) if callable(share) else share), (logprobs or {}).get(label, -1)
                    )
                    for each, hard in zip(requests, hardness, strict=True)
                ]
                read = {"decode": pages_read} if "sparse" in label else {}
                yield label, EngineRun(answers, ["B"], [], read, TOKEN_BYTES.get(label, 140))

        monkeypatch.setattr(caches, "run_in_processes", engines)
        assert main(["eval", "my model", "--json", str(tmp_path / "report.json"), *map(str, flags)]) == status
        return capsys.readouterr().out.splitlines(), json.loads((tmp_path / "report.json").read_text()), started

    return run


def outcomes(report):
    return {label: found["outcome"] for label, found in report["verdict"]["caches"].items()}


def test_no_flags_catch_a_sparse_preset_that_collapses_only_at_the_longest_length(run):
    lines, report, started = run({SPARSE: lambda length: 0.11 if length > 4096 else 0.97})
    assert lines[0] == (
        "Verdict: Use FP4_STREAM with the preset 'default'. No loss shows, at up to 8,192 tokens. "
        "Do not use the preset 'sparse'."
    )
    assert shlex.split(lines[1]) == ["vllm", "serve", "my model", "--attention-backend", "FP4_STREAM"]
    assert outcomes(report) == {"fp4": "holds", ACCURATE: "holds", SPARSE: "loses", "fp8": "holds"}
    assert report["verdict"]["caches"][SPARSE]["reason"].count("at 8192 tokens") == 6
    assert report["tasks"]["keys"]["breakdowns"]["length"]["8192"][SPARSE]["score_change_from_fp4"]["high"] < -0.5
    assert (list(report["skipped"]), report["passed"]) == (["gsm8k", "replies"], True)
    # Or a document would be one chunk, which reads no cache.
    assert {arguments["max_num_batched_tokens"] for arguments in started.values()} == {2048}


def test_a_default_that_loses_gives_way_to_the_accurate_preset(run):
    lines, report, started = run({"fp4": 0.85}, *QUICK)
    assert json.loads(shlex.split(lines[1])[-1]) == {"fp4_backend": {"preset": "accurate"}}
    assert (report["verdict"]["use"], outcomes(report)["fp4"], SPARSE in started) == (ACCURATE, "loses", False)
    assert f"No row for {SPARSE}: it is dense up to 4096 tokens, and this run has no longer context." in lines


@pytest.mark.parametrize("logprob", [-1.2, np.nan])
def test_perplexity_alone_can_rule_a_cache_out_but_never_in(run, logprob):
    flags = ["--tasks", "perplexity", "--samples", 4, "--length", 512]
    lines, report, _ = run({}, *flags, logprobs={"fp4": logprob})
    assert outcomes(report) == {"fp4": "loses", ACCURATE: "unproven", "fp8": "unproven"}
    assert lines[0].startswith("Verdict: This run has too little data to choose a preset. Do not use")
    lines, *_ = run({}, *flags, logprobs=dict.fromkeys(["fp4", ACCURATE], logprob))
    assert lines[0].startswith("Verdict: Do not switch")


@pytest.mark.parametrize(
    ("shares", "flags", "line"),
    [
        ({}, ["--lookup-keys", 2], "Not judged: lookup: 24 questions are too few to judge"),
        (dict.fromkeys(TOKEN_BYTES, 0.1), [], "Not judged: lookup: bf16 itself scores 20% or less."),
        ({"bf16": 0.8, "fp4": 0.68}, ["--lookup-keys", 4], "Unproven: fp4: a loss is not ruled out: lookup -"),
    ],
)
def test_too_little_data_recommends_nothing_and_says_what_is_missing(run, shares, flags, line):
    lines, report, _ = run(shares, *QUICK, "--options", "{}", *flags)
    assert (lines[0], report["verdict"]["use"]) == ("Verdict: This run has too little data to choose a preset.", None)
    assert any(each.strip().startswith(line) for each in lines)


@pytest.mark.parametrize(("pages_read", "use"), [(0.3, SPARSE), (1, None)])
def test_a_sparse_row_must_have_skipped_pages(run, pages_read, use):
    assert run({}, *QUICK, "--preset", "sparse", pages_read=pages_read)[1]["verdict"]["use"] == use


@pytest.mark.parametrize("flags", [["--max-score-drop", "3%"], ["--parallel"], ["--options", "{}"]])
def test_a_gate_or_a_shared_gpu_gets_no_rows_that_it_did_not_ask_for(run, flags):
    assert list(run({ACCURATE: 0}, *QUICK, *flags)[2]) == ["fp4", "bf16", "fp8"]


def test_a_low_bit_peer_or_a_further_preset_that_cannot_run_costs_only_its_row(run, tmp_path):
    refused = {"flashinfer-nvfp4": "no heads of 64", ACCURATE: "not with ALiBi"}
    lines, report, started = run(refused, *QUICK, "--peer", "Low-Bit", "--plot", tmp_path / "plot.svg")
    for name, settings in LOW_BIT_CACHES.items():
        assert (started[name]["attention_backend"], started[name]["kv_cache_dtype"]) == settings
    assert refused.items() <= report["left_out"].items()
    assert "No row for flashinfer-nvfp4: no heads of 64." in lines
    assert (report["passed"], report["caches"]["turboquant-k8v4"]["token_bytes"]) == (True, 140)
    assert all(text in (tmp_path / "plot.svg").read_text() for text in ("KiB a token", "triton-int4"))


def test_vllm_knows_the_low_bit_caches():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    for backend, dtype in LOW_BIT_CACHES.values():
        assert backend is None or backend in AttentionBackendEnum.__members__
        assert dtype in local.get_args(local.names.CacheDType)


def test_prose_is_scored_behind_each_prefilled_context(run, capsys):
    flags = ["--tasks", "perplexity", "--samples", "2", "--length", "128", "--contexts", "4k", "1k"]
    lines, report, started = run({}, *flags)
    prose = report["tasks"]["perplexity"]
    assert (prose["size"]["scored_tokens"], started["fp4"]["max_model_len"]) == (4 * 127, 4096 + 128)
    assert list(prose["breakdowns"]["position"]) == ["1152", "4224"]
    assert "KL, nats, at 1152 4224" in [" ".join(line.split()) for line in lines]
    assert main(["eval", "any", *flags, "8k"]) == 1
    assert "make 8320 tokens, beyond the limit of 8192" in capsys.readouterr().err


def test_replies_that_were_asked_for_need_a_chat_log(run, capsys):
    assert main(["eval", "any", "--tasks", "replies"]) == 1
    assert "give --text a chat log with replies" in capsys.readouterr().err
