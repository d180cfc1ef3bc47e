"""What `eval` keeps when an engine fails or the run is cut short. The engines are stand-ins."""

import json
import signal

import pytest
import torch

from fp4_backend.cli import main
from fp4_backend.evals import caches
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.integrations.vllm.tools.replay import EngineRun
from tests.evals.predictions import predict
from tests.pipes import closed_pipe

PEER, SECRET = "triton_attn", "hf_0123456789"


@pytest.fixture
def run(tmp_path, monkeypatch, model):
    """`at` has what happens in place of an engine: a failure's message, or a signal."""
    monkeypatch.setattr(local, "prepare", lambda *_: {})
    monkeypatch.setattr(local, "describe_model", lambda *_: model)
    monkeypatch.setattr(local, "check_backend", lambda *_: None)
    file = tmp_path / "report.json"

    def run(at, *flags):
        def engines(jobs, **_):
            finished = set()
            for label, job in jobs.items():
                assert set(json.loads(file.read_text())["caches"] if finished else ()) == finished
                if isinstance(at.get(label), str):
                    yield label, ValueError(at[label])
                    continue
                if label in at:
                    signal.raise_signal(at[label])
                answers = [predict(torch.randn(len(r.scored), 20), [0] * len(r.scored), top=8) for r in job.args[2]]
                finished.add(label)
                yield label, EngineRun(answers, ["B"], [])

        monkeypatch.setattr(caches, "run_in_processes", engines)
        arguments = json.dumps({"loader": {"token": SECRET}})
        command = ["eval", "any", "--tasks", "perplexity", "--samples", "2", "--length", "600", "--peer", PEER]
        command += ["--options", "{}"]
        status = main([*command, "--engine-args", arguments, "--json", str(file), *map(str, flags)])
        assert SECRET not in file.read_text()
        return status, json.loads(file.read_text())

    return run


def test_a_whole_run_passes_its_gate_only_on_enough_tokens(run, capsys):
    status, report = run({}, "--max-kl", "100")
    assert (status, report["passed"], list(report["caches"])) == (0, True, ["bf16", "fp8", PEER, "fp4"])
    status, report = run({}, "--max-kl", "100", "--length", "500")
    assert (status, report["passed"], report["gates"][0]["value"] < 100) == (3, False, True)
    assert all("872 tokens beyond each sample's first 64 are too few" in text for text in capsys.readouterr())


def test_a_failing_peer_costs_only_its_row(run, capsys):
    status, report = run({"fp8": f"the fp8 engine failed: {SECRET} is wrong"}, "--max-kl", "99", "--max-kl-ratio", "99")
    assert (status, report["passed"], list(report["caches"])) == (1, False, ["bf16", PEER, "fp4"])
    assert report["unfinished"] == {"fp8": "the fp8 engine failed: hidden is wrong"}
    assert [gate["passed"] for gate in report["gates"]] == [True, False]
    out, err = capsys.readouterr()
    assert "No row for fp8: the fp8 engine failed: hidden is wrong." in out
    assert err.splitlines()[-1] == "fp4-backend: the fp8 engine failed: hidden is wrong"


def test_without_the_reference_our_own_figures_are_kept(run, tmp_path, capsys):
    status, report = run({"bf16": "out of memory"}, "--max-kl", "99", "--plot", tmp_path / "plot.svg")
    assert (status, list(report["unfinished"]), report["gates"][0]["passed"]) == (1, ["bf16", "fp8", PEER], False)
    assert {label: list(row) for label, row in report["tasks"]["perplexity"]["figures"].items()} == {
        "fp4": ["perplexity"]
    }
    printed = capsys.readouterr().out
    assert printed.startswith("Verdict: There is none, since the 16-bit engine did not finish.")
    assert "Changes are from" not in printed


def test_a_refusal_of_ours_leaves_an_earlier_report_alone(run, tmp_path):
    (tmp_path / "report.json").write_text('"earlier"')
    assert run({"fp4": "refused"}) == (1, "earlier")


def test_a_signal_keeps_the_table_the_report_and_the_plot(run, tmp_path, capsys):
    status, report = run({"fp8": signal.SIGTERM}, "--plot", tmp_path / "plot.svg")
    assert (status, report["passed"], list(report["unfinished"])) == (143, False, ["fp8", PEER])
    assert report["tasks"]["perplexity"]["figures"]["fp4"]["kl"]["value"] > 0
    assert "KL, nats" in capsys.readouterr().out
    assert sorted(file.name for file in tmp_path.iterdir()) == ["plot.svg", "report.json"]


def test_a_closed_pipe_keeps_the_report_and_the_plot(run, tmp_path):
    with closed_pipe():
        status, report = run({}, "--plot", tmp_path / "plot.svg")
    assert (status, report["unfinished"], (tmp_path / "plot.svg").exists()) == (141, {}, True)
