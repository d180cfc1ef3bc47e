"""The README's plot, from reports that are written as the commands write them."""

from dataclasses import asdict

import pytest

from benchmarks import speed_and_accuracy
from fp4_backend.bench.serve import report as serve_report
from fp4_backend.bench.serve.report import EngineResult, ShapeResult
from fp4_backend.cli.arguments import write_report
from fp4_backend.evals import report
from fp4_backend.evals.caches import Cache, our_caches, peer_caches
from fp4_backend.evals.evaluation import Evaluation
from fp4_backend.evals.figures import TaskResult
from fp4_backend.evals.stats import Estimate

ACCURATE = "fp4 preset=accurate"
RATES = {"fp4": 4850, ACCURATE: 3500, "flashinfer-fp8": 3200, "fp8": 3000, "bf16": 1700}
LOW_BIT_RATES = {"turboquant-4bit": 900, "triton-int4": 800, "flashinfer-nvfp4": 700, "turboquant-k8v4": 600}
MILLINATS = {"fp4 preset=default": 4, ACCURATE: 2, "flashinfer:fp8": 9, "fp8": 14, "fp4 ring_tokens=64": 3}
MILLINATS |= dict(zip(LOW_BIT_RATES, [20, 30, 40, 10], strict=True))


def write_reports(folder, peers=("FLASHINFER:fp8",), presets=("default", "accurate"), rates=RATES):
    engines = {
        label: EngineResult(660 * rate, {"fullx16k": ShapeResult(99, 16384, 30, rate, 38e3, "cache")})
        for label, rate in rates.items()
    }
    ours = our_caches([*({"preset": name} for name in presets), {"ring_tokens": 64}])
    speeds = {"device": "NVIDIA H200", "model": "llama-3.1-8b", "engine_arguments": {}}
    speeds["variants"] = {ACCURATE: asdict(ours[ACCURATE].options)}
    write_report(folder / "serve.json", "bench serve", speeds | {"engines": serve_report.as_data(engines)})

    caches = {"bf16": Cache("FLASH_ATTN", "bfloat16"), "fp8": Cache("FLASH_ATTN", "fp8")} | peer_caches(peers) | ours
    tasks = {}
    for task, unit in ("perplexity", 1e-3), ("lookup", 5e-3):
        figures = {label: {"kl": Estimate(*(kl * unit * x for x in (1, 0.9, 1.1)))} for label, kl in MILLINATS.items()}
        tasks[task] = TaskResult(task, {}, {"bf16": {}} | figures)
    described = {label: asdict(cache) for label, cache in caches.items()}
    evaluation = Evaluation("HuggingFaceTB/SmolLM2-135M-Instruct", {"device": "NVIDIA H100"}, described, tasks, {})
    write_report(folder / "eval.json", "eval", report.as_data(evaluation, []))
    return [str(folder / name) for name in ("serve.json", "eval.json", "plot.svg")]


@pytest.mark.parametrize(("peers", "flashinfer_kl"), [(["FLASHINFER:fp8"], 9), ([], 14)])
def test_rows_of_one_backend_are_paired_and_a_borrowed_kl_is_named(tmp_path, monkeypatch, peers, flashinfer_kl):
    drawn, draw = [], speed_and_accuracy.draw
    monkeypatch.setattr(speed_and_accuracy, "draw", lambda points, *rest: drawn.extend(points) or draw(points, *rest))
    speed_and_accuracy.main(write_reports(tmp_path, peers))
    assert [(point.name, point.speed.tokens_per_second, round(point.loss.kl["perplexity"][0])) for point in drawn] == [
        ("FP4_STREAM", 4850, 4),
        ("FP4_STREAM, accurate", 3500, 2),
        ("FP8, FLASHINFER", 3200, flashinfer_kl),
        ("FP8, FLASH_ATTN", 3000, 14),
        ("BF16, FLASH_ATTN", 1700, 0),
    ]
    picture = (tmp_path / "plot.svg").read_text()
    assert "3.20 M cache tokens" in picture
    assert "Llama-3.1-8B's shape with random weights, on NVIDIA H200" in picture
    assert "KL: SmolLM2-135M-Instruct, on NVIDIA H100" in picture
    assert ("FLASHINFER shows FLASH_ATTN's KL" in picture) == (not peers)


@pytest.mark.parametrize(("peers", "kept"), [(["low-bit"], 4), (["auto:turboquant_4bit_nc"], 1)])
def test_a_low_bit_cache_is_drawn_only_with_a_kl_of_its_own(tmp_path, monkeypatch, capsys, peers, kept):
    drawn, draw = [], speed_and_accuracy.draw
    monkeypatch.setattr(speed_and_accuracy, "draw", lambda points, *rest: drawn.extend(points) or draw(points, *rest))
    monkeypatch.setitem(MILLINATS, "auto:turboquant_4bit_nc", 20)
    speed_and_accuracy.main(write_reports(tmp_path, peers, rates=RATES | LOW_BIT_RATES))
    assert [(point.name, round(point.loss.kl["perplexity"][0]), point.borrows_loss) for point in drawn[5:]] == [
        (name, MILLINATS[name], False) for name in list(LOW_BIT_RATES)[:kept]
    ]
    assert capsys.readouterr().err.count("is left out") == 4 - kept


def test_a_report_that_lacks_a_point_is_refused_with_its_command(tmp_path):
    files = write_reports(tmp_path, presets=["accurate"])
    with pytest.raises(SystemExit, match="no row for the default cache; write one with `fp4-backend eval MODEL"):
        speed_and_accuracy.main(files)
    with pytest.raises(SystemExit, match=r"no speed at 32x8k .*`fp4-backend bench serve --shapes 32x8k"):
        speed_and_accuracy.main([*files, "--shape", "32x8k"])


def test_the_options_in_a_released_report_still_name_their_preset():
    stored = {"preset": "accurate", "kernels": "auto", "ring_tokens": 32, "smoothing": "weights", "refit_keys": True}
    stored |= {"sparse_share": "off", "dense_below": 4096, "sparse_pass": "auto", "repair_share": 0.0625}
    stored |= {"residual_planes": "keys", "native_prefill": False, "native_repair": 0.25, "native_terms": 4}
    assert speed_and_accuracy.preset_of(stored) == "accurate"
    assert speed_and_accuracy.preset_of(stored | {"ring_tokens": 64}) is None
