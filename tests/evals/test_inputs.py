import json
import tracemalloc
from decimal import Decimal
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from fp4_backend.evals import gsm8k, inputs
from fp4_backend.evals.samples import Text
from fp4_backend.integrations.vllm.tools.local import ModelFacts

RECORDS = [
    {"question": "Zoë has 2 €. Twice that?", "answer": "2*2 = <<2*2=4>>4\n#### 4"},
    {"question": "B?", "answer": 7},
]
PROBLEMS = [gsm8k.Problem("Zoë has 2 €. Twice that?", "2*2 = 4\n#### 4", 4), gsm8k.Problem("B?", "#### 7", 7)]
JSONL = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
LAST = "Three\u2028\u00e9" * 12
# A model with no chat template, whose tokens are characters.
CHARACTERS = ModelFacts(
    8192, "bfloat16", SimpleNamespace(encode=lambda text, **_: [*map(ord, text)], decode=lambda x: "".join(map(chr, x)))
)


def read(source):
    return CHARACTERS.tokenizer.decode(Text(source).take(CHARACTERS, 1000))


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n") + "\r\n",
        JSONL.replace('"question"', '"Question"'),
        JSONL.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(RECORDS, indent=2),
    ],
)
def test_problems_read_alike_however_they_were_saved(tmp_path, content):
    assert gsm8k.read_problems(saved(tmp_path, "a.JSONL", content)) == PROBLEMS


def test_the_default_problems_come_from_the_hubs_parquet_file(tmp_path, monkeypatch):
    table = pyarrow.Table.from_pylist([{**record, "answer": str(record["answer"])} for record in RECORDS])
    pyarrow.parquet.write_table(table, tmp_path / "download")
    files = {("openai/gsm8k", "main/test-00000-of-00001.parquet", "dataset"): tmp_path / "download"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *path, repo_type: files[*path, repo_type])
    assert gsm8k.read_problems(gsm8k.HUB_SOURCE) == PROBLEMS
    with pytest.raises(inputs.HubUnreachableError, match="give a local file"):
        Text("hf://datasets/some/other/file.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"\ufeff\r\nOne\r\ntwo\r\n\r\n{LAST}\r\n"),
        ("a.txt", f"One\r\ntwo\r\n\r\n{LAST}".encode("utf-16")),
        ("a.txt", f"One\rtwo\r\r{LAST}"),
        ("a.jsonl", f'{{"text": "One\\ntwo", "score": NaN}}\n{{"text": ""}}\n{{"TEXT": "{LAST}"}}'),
        ("a.jsonl", f'{{"text": null, "prompt": "One\\ntwo", "completion": null}}\n{{"text": "{LAST}"}}'),
        ("a.jsonl", f'{{"prompt": "One", "completion": "two"}}\n{{"messages": [{{"content": "{LAST}"}}]}}'),
        ("a.json", json.dumps([{"text": "One\ntwo", "kept": [True, -1.5e-9]}, {"text": LAST}], indent=1)),
    ],
)
@pytest.mark.parametrize("chunk", [1, 7, 1 << 16])
def test_prose_reads_alike_from_text_and_records(tmp_path, monkeypatch, name, content, chunk):
    monkeypatch.setattr(inputs, "_CHUNK_BYTES", chunk)
    assert read(saved(tmp_path, name, content)) == f"One\ntwo\n\n{LAST}"


@pytest.mark.parametrize("encoding", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_only_the_text_of_a_parquet_file_is_read(tmp_path, monkeypatch, capsys, encoding):
    monkeypatch.setattr(inputs, "MAX_RECORD_SIZE", 20_000)
    rows = [{"Text": "One", "messages": None}, {"messages": [{"content": LAST}], "image": b"0" * 50_000}]
    table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=1, **encoding)
    assert read(str(tmp_path / "a.parquet")) == f"One\n\n{LAST}"
    assert "row 1 and 1 more: the field 'image' was not read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "encoding"),
    [
        ({"text": ["a" * 50_000]}, {}),
        ({"text": ["a" * 50_000] * 50}, {}),
        ({"text": ["a" * 50_000] * 50}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        ({"messages": [[{"content": "a" * 1000}] * 50]}, {}),
        ({"messages": [[{"content": ""}] * 20_001]}, {}),
    ],
    ids=["compressed", "dictionary", "deltas", "nested", "nested values"],
)
def test_a_small_parquet_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch, columns, encoding):
    monkeypatch.setattr(inputs, "MAX_RECORD_SIZE", 20_000)
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", **encoding)
    with pytest.raises(ValueError, match=r"has rows of more than .*; give shorter ones"):
        Text(str(tmp_path / "a.parquet"))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.parquet"])
def test_memory_follows_the_sample_and_not_the_file(tmp_path, name):
    records = [{"text": f"{number} {'word ' * 200}end"} for number in range(32_000)]
    prose, path = "\n\n".join(record["text"] for record in records), tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, compression="none")
    else:
        forms = {"a.txt": prose, "a.json": json.dumps(records), "a.jsonl": "\n".join(map(json.dumps, records))}
        path.write_text(forms[name])
    Text(str(path))  # imports what it needs
    tracemalloc.start()
    try:
        tokens = (text := Text(str(path))).take(CHARACTERS, 3000)
        used = tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes()
    finally:
        tracemalloc.stop()
    assert (CHARACTERS.tokenizer.decode(tokens), text.notes) == (prose[:3000], [])
    assert used < path.stat().st_size / 2


def test_a_record_that_never_ends_and_too_many_problems_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_RECORD_SIZE", 1000)
    with pytest.raises(ValueError, match="or a record is over"):
        Text(saved(tmp_path, "a.jsonl", '{"text": "' + "a" * 200_000))
    monkeypatch.setattr(gsm8k, "_MAX_PROBLEMS", 2)
    with pytest.raises(ValueError, match="more than 2 problems; give a part of it"):
        gsm8k.read_problems(saved(tmp_path, "a.jsonl", JSONL * 2))


def test_the_default_prose_fills_the_default_samples():
    assert len(inputs.python_reference().split()) > 45000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", b"caf\xe9 au lait", "save it as UTF-8"),
        ("a.txt", "Too short.", "give a longer --text"),
        ("a.jsonl", JSONL.encode("utf-16-le"), "UTF-16 with no byte order mark"),
        ("a.txt", LAST.encode()[:-1], "cut within a character"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut sh', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text":\n oops}]', "line 3 is not valid JSON"),
        ("a.jsonl", '{"messages": [{"tool_calls": [7]}]}', "record 1 on line 1 has 7 in place of"),
        ("a.jsonl", "\n", "holds no records"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"', "line 2 must be a JSON object"),
        ("a.jsonl", '{"text": "a"}\n\n{"essay": "b"}', 'line 3 needs text in "text".*has ."essay"'),
        ("a.parquet", "text", "not a Parquet file"),
    ],
)
def test_bad_prose_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("record", "message"),
    [({"question": "A?"}, 'needs a "question" and an "answer"'), ({"question": "A?", "answer": "1,5"}, "be a number")],
)
def test_bad_problems_are_refused_with_their_place(tmp_path, record, message):
    with pytest.raises(ValueError, match=f"line 3.*{message}"):
        gsm8k.read_problems(saved(tmp_path, "a.jsonl", f"{JSONL}\n{json.dumps(record)}"))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### $1,200.50 or 9", "1200.5"),
        ("She has 16-3 eggs, so -2.", "-2"),
        ("It is 16-3", "3"),
        ("It costs 18.\n####", "18"),
        ("No idea", None),
    ],
)
def test_the_answer_of_a_generated_text(text, number):
    assert gsm8k.final_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"<think>Maybe \boxed{3}.</think> #### Step 1 ... $\boxed{\$1{,}200.50}$ for 4 days", "1200.5"),
        (r"\boxed{70\,000 \text{ m}^2}", "70000"),
        ("#### 1. Add\nThe sum is 9.", "9"),
    ],
)
def test_the_answer_of_a_chat(text, number):
    assert gsm8k.final_number(text, in_chat=True) == Decimal(number)
