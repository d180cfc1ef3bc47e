"""`bench sparse`. Our contenders run on the CPU; PyTorch stands in for FlashAttention, and a table for the clock."""

import json
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fp4_backend import Sparsity, plan_sparse
from fp4_backend.bench import ours, sparse
from fp4_backend.bench.accuracy import read_accuracy
from fp4_backend.bench.shapes import PrefillShape, Shape, parse_share, write_share
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.cli import main
from fp4_backend.cli.arguments import write_report
from fp4_backend.evals.evaluation import Evaluation
from fp4_backend.evals.figures import TaskResult
from fp4_backend.evals.report import as_data
from fp4_backend.evals.stats import Estimate
from fp4_backend.options import Options
from fp4_backend.sparse.reference import rank_by_summaries, select_pages

PRESET = Options.parse({"preset": "sparse"})
HEADS = Heads(4, 1, 64)
COMMAND = ["bench", "sparse", "--heads", "4", "--kv-heads", "1", "--head-size", "64"]
TIMES = {"fp4": 100, "fp4-append": 110, "fa-bf16": 300, "fa-bf16-write": 305}


def measure(shape, share, heads=HEADS):
    return sparse.Sparse(heads, Attention(), ["fa-bf16"], [share], PRESET).measure(shape)


@pytest.fixture
def on_the_cpu(monkeypatch, clock):
    """A sparse call takes its share of 200 microseconds, and contexts are sparse from 256 tokens on."""

    def time_of(name, setting):
        return 7 if setting == "plans" else TIMES.get(name) or 200 * float(name.split()[1]) + 20 * ("append" in name)

    def time_plan(make_plan):
        make_plan()
        return 30, 9

    clock.time_of = time_of
    monkeypatch.setattr(sparse, "time_fresh_plan", time_plan)
    monkeypatch.setattr(sparse, "peak_bytes", lambda call: 3 << 20)
    monkeypatch.setattr(sparse, "Sparsity", lambda share, dense_below: Sparsity(share, 256, min_chunk=1))


@pytest.fixture
def eval_report(tmp_path):
    """As `eval` writes it."""
    shares = {"bf16": None, "fp8": None, "fp4": "off", "fp4 $a^$\n": 0.25, "fp4 preset=sparse": 0.125}
    caches = {label: {"options": share and {"sparse_share": share}} for label, share in shares.items()}
    figures = {label: {"score": Estimate(0.9 - index / 10, 0.4, 0.95)} for index, label in enumerate(shares)}
    figures["fp4"] = {"score": Estimate(0.7, math.nan, math.nan)}
    evaluation = Evaluation("my $model_$", {}, caches, {"lookup": TaskResult("Look-up", {}, figures)}, {})
    write_report(path := tmp_path / "eval.json", "eval", as_data(evaluation, []))
    return path


@pytest.mark.usefixtures("on_the_cpu")
def test_the_command_reports_and_draws(tmp_path, capsys, eval_report):
    eval_report.write_text(eval_report.read_text(), encoding="utf-8-sig")
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.svg"), "--accuracy", str(eval_report)]
    assert main([*COMMAND, "--sinks", "--queries", "2", "--shapes", "1x1026", "1x20@640", *files]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines[1:])) <= 120
    assert {
        "1x1026 FA BF16 100.0% 300.0 0.33x 1.00x 305.0 - - -",
        "1x1026 dense 100.0% 100.0 1.00x 3.00x 110.0 7.0 - -",
        "1x1026 sparse 1/4 25.1% 50.0 2.00x 6.00x 70.0 7.0 - -",
        "1x20@640 sparse 1/2 51.5% 100.0 1.00x 3.00x 120.0 9.0 30.0 3",
    } <= {" ".join(line.split()) for line in lines}
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["report"], report["version"]) == ("bench sparse", 1)
    assert report["shares"] == sorted({1 / 16, 1 / 8, PRESET.sparse_share, 1 / 4, 1 / 2})
    decode, prefill = report["results"]
    assert (decode["full_share_errors"], prefill["full_share_errors"]) == ({"decode": 0}, {"prefill": 0})
    assert 0 < decode["dense_error"] < 0.4
    picture = (tmp_path / "a.svg").read_text()
    texts = "Speed-up over dense FP4", "Speed-up over FA BF16", "1x20@640", "my $model_$", r"fp4 $a^$\n", "BF16"
    assert all(f"<!-- {text} -->" in picture for text in texts)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_kernels_run(monkeypatch):
    monkeypatch.setattr(ours, "plan_sparse", partial(plan_sparse, kernels="triton"))
    monkeypatch.setattr(ours.Step, "append_and_attend", lambda *_: None)  # halves the time
    decode, prefill = measure(Shape.parse("1x321"), 0.5), measure(PrefillShape.parse("1x9@320"), 0.5)
    assert not decode["failures"] + prefill["failures"]
    assert all(error > 0 for result in (decode, prefill) for error in result["full_share_errors"].values())


@pytest.mark.usefixtures("on_the_cpu")
def test_a_wrong_output_and_a_large_workspace_fail_the_run_and_keep_its_figures(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sparse, "peak_bytes", lambda call: 512 << 20)
    monkeypatch.setattr(ours, "sparse_attention", lambda *_, out, **__: out)
    monkeypatch.setattr(sparse.flash_attention, "enter_prefill", lambda *_: 1 / 0)
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.svg")]
    assert main([*COMMAND, "--shapes", "1x9@320", "--shares", "50%", *files]) == 1
    out, err = capsys.readouterr()
    assert "FAILED at 1x9@320: with a share of 1, the output is not finite." in out
    assert "takes 512 MiB, and must stay under 512." in out
    assert err == "FA BF16: division by zero\n"
    assert len(json.loads((tmp_path / "a.json").read_text())["results"][0]["failures"]) == 2
    assert "Speed-up over dense FP4" in (tmp_path / "a.svg").read_text()


@pytest.mark.usefixtures("pretend_hopper")
def test_every_copy_has_its_own_summaries_and_tiles_select_all_over_the_context(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(L2_cache_size=200_000))
    pages, count, tile = 256, 48, 32
    plain = Workload.draw([pages * 64 + 16 * tile], Heads(4, 1, 128), Attention(), "cpu", [16 * tile])
    work = sparse.with_decisive_queries(plain)
    first, *_, last = (copy.cache for copy in ours.sparse_steps(work, [Sparsity(0.5), Sparsity(0.125)])[0].copies)
    assert first.summaries.data_ptr() != last.summaries.data_ptr()
    summarized = last.summaries[work.batch.page_table[0, :pages]]

    def selected_by(query):
        tiles = query.float().split(tile)
        return torch.cat([select_pages(rank_by_summaries(queries, summarized, 128**-0.5), count) for queries in tiles])

    assert selected_by(plain.query).float().mean() > 0.6 * pages
    assert selected_by(work.query).float().mean() == pytest.approx(pages / 2, rel=0.1)
    assert len(selected_by(work.query).unique()) > 0.85 * pages


@pytest.mark.parametrize("text", ["3/16", " 0.1875", "18.75%"])
def test_a_share_is_a_fraction_a_number_or_a_percentage(text):
    assert write_share(parse_share(text)) == "3/16"


@pytest.mark.parametrize("text", ["0", "2", "1/0", "1/", "nan", "half", "", "5%/2"])
def test_other_shares_are_refused(text):
    with pytest.raises(ValueError, match="write it like 1/8"):
        parse_share(text)


def test_accuracy_is_read_by_share(eval_report):
    accuracy = read_accuracy(eval_report)
    assert (accuracy.reference.label, accuracy.reference.value) == ("bf16", 0.9)
    assert [(score.share, round(score.value, 1)) for score in accuracy.ours] == [(0.125, 0.5), (0.25, 0.6), (1, 0.7)]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{", "", "it is not JSON"),
        ("{", "[" * 100_000, "it is not JSON"),
        ('"eval"', '"doctor"', "it is no report of eval"),
        ('"version": 1', '"version": 2', "not version 1"),
        ('"lookup"', '"gsm8k"', "it has no look-up"),
        ('"sparse_share"', '"other"', "no row with a sparse_share"),
        ('"bf16"', '"other"', "no row for a 16-bit cache"),
        ('"figures"', '"other"', "the report is damaged"),
        ("0.25", '"0.25"', r"of 'fp4 $a^$\n' is damaged"),
        ("0.95", "NaN", "is damaged"),
    ],
    ids=lambda text: text[:16],
)
def test_a_wrong_accuracy_file_is_refused_first_in_one_line(eval_report, tmp_path, capsys, old, new, cause):
    eval_report.write_text(eval_report.read_text().replace(old, new))
    assert main([*COMMAND, "--plot", str(tmp_path / "a.png"), "--accuracy", str(eval_report)]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert f"{cause}; write one with `fp4-backend eval" in err


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [Shape.parse("2x8k"), PrefillShape.parse("1x256@8k")], ids=str)
def test_on_a_gpu_every_check_passes(shape):
    result = measure(shape, 0.25, replace(HEADS, size=128))
    assert (result["failures"], result["skipped"]) == ([], {})
