"""`bench traffic`: vLLM's real load generator, against toy servers on a pretended GPU."""

import gc
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoConfig

from fp4_backend.bench.serve import lineup
from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS
from fp4_backend.bench.traffic import figures, server, sizing, workloads
from fp4_backend.bench.traffic.points import Request, points_of
from fp4_backend.cli import main
from fp4_backend.integrations.vllm.tools import doctor, local

GIB = 1 << 30
TOY = (sys.executable, str(Path(__file__).with_name("toy_server.py")))
LLAMA = SimpleNamespace(
    hf_text_config=AutoConfig.for_model(**MODELS[DEFAULT_MODEL]),
    max_model_len=131072,
    use_mla=False,
    dtype=torch.bfloat16,
    get_vocab_size=lambda: 128256,
    get_head_size=lambda: 128,
    get_total_num_kv_heads=lambda: 8,
    get_total_num_hidden_layers=lambda: 32,
)
TALK = "[talk]\nprompt = 20\nreply = 50\nspread = 0.2\nrates = [40, 20]\n"
DRAFTS = """
[drafts]
history = 100
prompt = 20
reply = 40
spread = 0
clients = 2
request_seconds = 0.1
engine_args.speculative_config = {method = "ngram"}
"""


@pytest.fixture
def h200(monkeypatch, tmp_path):
    machine = doctor.describe_installation()
    monkeypatch.setattr(doctor, "describe_installation", lambda: machine)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (139 * GIB, 140 * GIB))
    monkeypatch.setattr(local, "uses_gpu", lambda: True)
    monkeypatch.setattr(local, "prepare", lambda *_: {})
    monkeypatch.setattr(local, "model_config", lambda *_: LLAMA)
    monkeypatch.setattr(server.Server, "COMMAND", TOY)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("no_proxy", "")
    yield
    gc.unfreeze()


@pytest.fixture
def traffic(h200, monkeypatch, tmp_path):
    """Runs the command, and checks that it leaves no process. Returns its points, and each server's log."""

    def run(*flags, toml=TALK, faults=None, status=0):
        monkeypatch.setenv("TOY_FAULTS", json.dumps(faults or {}))
        monkeypatch.setenv("TOY_CALLER", str(os.getpid()))
        (tmp_path / "own.toml").write_text(toml)
        report = tmp_path / "report.json"
        files = ["--workloads", tmp_path / "own.toml", "--logs", tmp_path, "--json", report]
        assert main(["bench", "traffic", "--seconds", "0.2", *map(str, files), *map(str, flags)]) == status
        logs = {log.stem: [*map(json.loads, log.read_text().splitlines())] for log in tmp_path.glob("*.log")}
        assert all(has_ended(pid) for log in logs.values() for pid in log[0]["processes"])
        return json.loads(report.read_text())["points"] if report.exists() else [], logs

    return run


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(100):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        return False
    return True


def test_every_server_gets_the_same_requests_and_ours_is_set_against_the_best(traffic, tmp_path, capsys):
    points, logs = traffic("--plot", tmp_path / "plot.svg", toml=TALK + DRAFTS)

    assert [(point["rate"], point["clients"], point["requests"]) for point in points] == [
        (20, None, 4),
        (40, None, 8),
        (None, 2, 4),
    ]
    for point in points:
        ours, peer = point["servers"]["fp4"], point["servers"]["flashinfer-fp8"]
        ratio = ours["median_ttft_ms"] / peer["median_ttft_ms"]
        assert point["against_best_peer"]["fp4"]["median_ttft_ms"] == {"peer": "flashinfer-fp8", "ratio": ratio}
        assert (ours["failed"], ours["cached_share"], ours["preemptions"]) == (0, 0.25, point["requests"])
        assert (ours["cache_tokens"], ours["acceptance_length"]) == (4096, 2.5 if point["clients"] else None)
    sent = [
        sorted((request["prompt"], request["max_tokens"]) for request in logs[f"talk-{name}"][1:])
        for name in ("1-fp4", "2-bf16", "3-flashinfer-fp8")
    ]
    assert sent[0] == sent[1] == sent[2]
    assert len({tuple(prompt[:16]) for prompt, _ in sent[0]}) == 8 + 4 + 8  # with the warm-up's
    assert " ".join(logs["talk-1-fp4"][0]["flags"][4:]) == (
        f"--load-format dummy --gpu-memory-utilization 0.05 --kv-cache-memory-bytes {25 * GIB} "
        "--skip-tokenizer-init --attention-backend FP4_STREAM"
    )
    printed = capsys.readouterr().out
    assert (printed.count("fp4 / best peer"), printed.count("a draft")) == (3, 1)
    assert "drafts, 2 at a time" in (tmp_path / "plot.svg").read_text()


def test_groups_sample_their_replies_also_from_a_peer_whose_backend_vllm_chooses(traffic):
    toml = "[rl]\nprompt = 20\nreply = 9\nsamples = 3\nclients = 4\nrequest_seconds = 1"
    (point,), logs = traffic("--backends", "fp4", "turboquant-4bit", toml=toml)
    started, *requests = logs["rl-2-turboquant-4bit"]
    assert started["flags"][-2:] == ["--kv-cache-dtype", "turboquant_4bit_nc"]
    assert list(Counter((tuple(each["prompt"]), each["temperature"]) for each in requests).values()) == [3] * 4
    assert (point["requests"], requests[0]["temperature"]) == (6, 1)
    assert point["against_best_peer"]["fp4"]["p99_ttft_ms"]["peer"] == "turboquant-4bit"


def test_a_preset_is_a_further_server_and_no_peer(traffic):
    (point,), logs = traffic("--rates", 10, "--backends", "fp4", "bf16", "--preset", "sparse", "--cache-memory", 1)
    assert {label: ratios["p99_ttft_ms"]["peer"] for label, ratios in point["against_best_peer"].items()} == {
        "fp4": "bf16",
        "fp4 preset=sparse": "bf16",
    }
    flags = logs["talk-2-fp4-preset-sparse"][0]["flags"]
    assert json.loads(flags[flags.index("--additional-config") + 1])["fp4_backend"]["sparse_share"] == 3 / 16
    assert 7000 < int(flags[flags.index("--max-model-len") + 1]) < 8192  # what 1 GiB holds in BF16


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cannot start", "ended as it started; ValueError: no kernel for hidden"),
        ("starts slowly", "did not start within --timeout"),
        ("refuses all", "failed requests as it warmed up for talk (2 x Service Unavailable)"),
        ("dies", "stopped answering at talk, 5 requests a second; RuntimeError: an illegal memory access"),
        ("hangs", "did not finish talk, 5 requests a second"),
    ],
)
def test_a_failing_peer_is_reported_and_the_rest_go_on(traffic, capsys, fault, cause):
    flags = ["--rates", 5, 10, "--backends", "fp4", "bf16", "--engine-args", '{"hf_token": "hunter2-secret"}']
    (_, last), _ = traffic(*flags, "--timeout", 3, faults={"FLASH_ATTN": fault})
    assert (list(last["servers"]), last["against_best_peer"]) == (["fp4"], {"fp4": {}})
    assert last["failures"]["bf16"].startswith(cause)
    assert f"The bf16 server {cause}" in capsys.readouterr().out


def test_requests_that_ours_fails_are_shown_and_fail_the_command(traffic, tmp_path, capsys):
    plot = tmp_path / "plot.svg"
    (point,), _ = traffic("--rates", 20, "--plot", plot, faults={"FP4_STREAM": "refuses some"}, status=1)
    assert (point["servers"]["fp4"]["failed"], point["against_best_peer"]) == (2, {"fp4": {}})
    assert "fp4: 2 failed: Service Unavailable" in capsys.readouterr().out
    assert "some requests failed" in plot.read_text()


def test_the_run_ends_at_once_if_ours_cannot_start(traffic, capsys):
    points, _ = traffic("--backends", "fp4", faults={"FP4_STREAM": "cannot start"}, status=1)
    assert not points
    assert "the fp4 server ended as it started; ValueError: no kernel" in capsys.readouterr().err


def test_a_signal_keeps_the_results_so_far(traffic, tmp_path):
    (point,), _ = traffic("--rates", 5, "--plot", tmp_path / "a.png", faults={"FLASHINFER": "signals"}, status=143)
    assert (list(point["servers"]), point["finished"]) == (["fp4", "bf16"], False)
    assert (tmp_path / "a.png").exists()


def test_a_server_ends_with_a_caller_that_is_killed(tmp_path):
    script = f"""
import os, pathlib
from fp4_backend.bench.traffic import server
server.Server.COMMAND = {TOY}
with server.serving("any", ["--attention-backend", "FP4_STREAM"], pathlib.Path("{tmp_path}/log"), os.environ) as toy:
    toy.wait_until_ready()
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == -9
    assert all(map(has_ended, json.loads((tmp_path / "log").read_text())["processes"]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cache-memory 40", "lower --cache-memory to 25"),
        ("any", "give --cache-memory"),
        ("--cache-memory 1 --workloads agents", "more than a 16-bit cache holds; raise --cache-memory"),
        ("--workloads chat --rates 1e9", "lower --seconds or the load"),
        ("--backends fp4 hpc-bf16", "needs the hpc package"),
        ("--preset sparse --preset accurate --preset native --backends fp4 bf16 fp8 flashinfer-fp8", "name fewer"),
    ],
)
def test_what_cannot_run_is_refused_before_a_server_starts(h200, monkeypatch, capsys, flags, message):
    monkeypatch.setattr(lineup, "find_spec", lambda _: None)
    assert main(["bench", "traffic", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("rates = [1]\nclients = 2", "a: give one of rates, clients and fill"),
        ("clients = 2", "a: give request_seconds"),
        ("rates = [1]\nhistory = 9", "give the number of histories"),
        ("rates = [0]", "a.rates.0: Input should be greater than 0"),
        ("rate = 1", "a.rate: Extra inputs"),
    ],
)
def test_a_faulty_workload_is_explained(tmp_path, fields, message):
    (tmp_path / "a.toml").write_text(f"[a]\nprompt = 9\nreply = 9\n{fields}")
    with pytest.raises(ValueError, match=message):
        workloads.choose([str(tmp_path / "a.toml")])


@pytest.mark.parametrize(("name", "least", "most"), [("agents", 0.6, 1), ("agents-overflow", 2.2, 3.1)])
def test_agents_fit_every_cache_or_only_ours_and_the_warm_up_caches_each_history(name, least, most):
    tokens = sizing.plain_tokens(20 * GIB, LLAMA, ranks=1)
    assert tokens == 20 * 8192
    (point,) = points_of(name, workloads.choose([name])[name], 8, 1000, tokens)
    warm, timed = ([request.prompt for request in each.requests()] for each in (point.warm_up(), point))
    histories = {tuple(prompt[:24576]) for prompt in timed}
    assert histories == {tuple(prompt[:24576]) for prompt in warm}
    assert least < len(histories) * 24576 / tokens < most
    assert len(histories) == point.clients < len(timed)
    assert len({tuple(prompt[24576:][:16]) for prompt in warm + timed}) == len(warm + timed)


def built_in(name):
    (point,) = points_of(name, workloads.choose([name])[name], 8, 1000, 10**5)
    return point, point.warm_up().requests(), point.requests()


def test_32_clients_share_one_cached_system_prompt_and_nothing_else():
    point, warm, timed = built_in("system-prompt")
    assert (point.clients, len({tuple(prompt[:24576]) for prompt, _ in warm + timed})) == (32, 1)
    assert len({tuple(prompt[24576:][:16]) for prompt, _ in warm + timed}) == len(warm + timed)


def test_rl_groups_are_16_requests_in_a_row_with_one_new_prompt_and_replies_of_their_own():
    point, warm, timed = built_in("rl-groups")
    groups = [[reply for _, reply in group] for _, group in groupby(timed, lambda request: request.prompt)]
    assert [len(replies) for replies in groups] == [16] * (point.clients // 16)
    assert all(len(set(replies)) > 8 for replies in groups)
    assert len({tuple(prompt[:16]) for prompt, _ in warm + timed}) == len(warm + timed) // 16


def test_figures_are_those_that_vllm_computes_with_a_tokenizer():
    from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
    from vllm.benchmarks.serve import calculate_metrics

    gaps = [(torch.rand(5 + number) / 100).tolist() for number in range(20)]
    outputs = [
        RequestFuncOutput(success=True, ttft=9 * own[0], itl=own, latency=9 * own[0] + sum(own), output_tokens=30)
        for own in gaps
    ]
    outputs.append(RequestFuncOutput(error="Traceback:\n  File\nOSError: reset\n"))
    theirs, lengths = calculate_metrics([], outputs, 2.0, None, [99], {})
    fields = {"ttfts": "ttft", "itls": "itl", "latencies": "latency", "errors": "error"}
    result = {name: [getattr(output, field) for output in outputs] for name, field in fields.items()}
    result |= {"output_lens": lengths, "duration": 2.0}
    ours = figures.summarize(result, [Request([], 30)] * 21)
    assert (ours[figures.THROUGHPUT], ours["errors"]) == (theirs.output_throughput, {"OSError: reset": 1})
    for latency in figures.LATENCIES:
        assert ours[f"median_{latency}_ms"] == pytest.approx(getattr(theirs, f"median_{latency}_ms"))
        assert ours[f"p99_{latency}_ms"] == pytest.approx(getattr(theirs, f"percentiles_{latency}_ms")[0][1])
    assert figures.summarize(result, [Request([], 31)] * 21)["errors"]["the reply was cut short"] == 20


def test_engine_arguments_become_flags_that_vllm_reads_back():
    from vllm.config import SpeculativeConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("--speculative-config", type=json.loads)
    drafts = workloads.choose(["reasoning"])["reasoning"].engine_args
    assert vars(parser.parse_args(server.as_flags(drafts))) == drafts
    assert drafts["speculative_config"].keys() <= SpeculativeConfig.__dataclass_fields__.keys()
    arguments = {"enforce_eager": True, "enable_prefix_caching": False, "seed": 0, "sizes": [1, 2], "backend": None}
    assert " ".join(server.as_flags(arguments)) == "--enforce-eager --no-enable-prefix-caching --seed 0 --sizes 1 2"
