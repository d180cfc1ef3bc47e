"""lm-evaluation-harness with the backend, as docs/evaluation.md runs it, on a local task."""

import json
import subprocess
import sys

import pytest

from tests.models import HAS_GPU, MODEL, buried_fact, engine_environment

TASK = """
task: buried_fact
dataset_path: json
dataset_kwargs: {data_files: {test: facts.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: code
generation_kwargs: {until: ["."], max_gen_toks: 7}
filter_list: [{name: trimmed, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


@pytest.mark.engine
def test_the_harness_generates_through_the_backend(tmp_path):
    facts = [{"prompt": buried_fact(code, 5), "code": str(code)} for code in (48213, 90577)]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, facts)))
    (tmp_path / "buried_fact.yaml").write_text(TASK)
    engine = f"pretrained={MODEL},attention_backend=FP4_STREAM,max_model_len=256"
    engine += ",gpu_memory_utilization=0.05,kv_cache_memory_bytes=268435456" if HAS_GPU else ""
    arguments = "--tasks buried_fact --include_path . --batch_size auto --output_path results".split()  # noqa: SIM905
    process = subprocess.run(
        [sys.executable, "-m", "lm_eval", "--model", "vllm", "--model_args", engine, *arguments],
        env=engine_environment(
            HF_DATASETS_CACHE=str(tmp_path / "cache"), HF_DATASETS_OFFLINE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0"
        ),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    reports = list(tmp_path.glob("results/**/results*.json"))
    assert reports, process.stdout[-6000:]
    assert json.loads(reports[0].read_text())["results"]["buried_fact"]["exact_match,trimmed"] == 1
    assert "FP4_STREAM has measured its scales" in process.stdout
