import json
from decimal import Decimal

import pyarrow.parquet
import pytest

from fp4_backend.evals import gsm8k, inputs

RECORDS = [
    {"question": "Zoë has 2 €. Twice that?", "answer": "2*2 = <<2*2=4>>4\n#### 4"},
    {"question": "B?", "answer": 7},
]
PROBLEMS = [gsm8k.Problem("Zoë has 2 €. Twice that?", "2*2 = 4\n#### 4", 4), gsm8k.Problem("B?", "#### 7", 7)]
JSONL = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n") + "\r\n",
        JSONL.replace('"question"', '"Question"').encode("utf-16"),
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
        inputs.read_prose("hf://datasets/some/other/file.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff\r\nOne\r\ntwo\r\n\r\nThree\u2028\u00e9\r\n"),
        ("a.jsonl", '{"text": "One\\ntwo"}\n{"text": ""}\n{"TEXT": "Three\u2028\u00e9"}'),
        ("cut.txt", "One\ntwo\n\nThree\u2028\u00e9\u20ac".encode()[:-1]),
        ("a.jsonl", '{"text": null, "prompt": "One\\ntwo", "completion": null}\n{"text": "Three\u2028\u00e9"}'),
        ("a.jsonl", '{"prompt": "One", "completion": "two"}\n{"messages": [{"content": "Three\u2028\u00e9"}]}'),
    ],
)
def test_prose_reads_alike_from_text_and_records(tmp_path, name, content):
    assert inputs.read_prose(saved(tmp_path, name, content)) == "One\ntwo\n\nThree\u2028\u00e9"


@pytest.mark.parametrize("encoding", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_only_the_text_of_a_parquet_file_is_read(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(inputs, "MAX_FILE_BYTES", 20_000)
    rows = [{"Text": "One", "messages": None}, {"messages": [{"content": "two"}], "image": b"0" * 50_000}]
    table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=1, **encoding)
    assert inputs.read_prose(str(tmp_path / "a.parquet")) == "One\n\ntwo"


@pytest.mark.parametrize(
    ("columns", "encoding"),
    [
        ({"text": ["a" * 50_000]}, {}),
        ({"text": ["a" * 1000] * 50}, {}),
        ({"text": ["a" * 1000] * 50}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        ({"messages": [[{"content": "a" * 1000}] * 50]}, {}),
        ({"messages": [[{"content": ""}] * 101]}, {}),
        ({"other": [0] * 101}, {}),
    ],
    ids=["compressed", "dictionary", "deltas", "nested", "nested values", "rows"],
)
def test_a_small_parquet_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch, columns, encoding):
    monkeypatch.setattr(inputs, "MAX_FILE_BYTES", 20_000)
    monkeypatch.setattr(inputs, "MAX_RECORDS", 100)
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", **encoding)
    with pytest.raises(ValueError, match=r"unpacks to more than .*; give a part of it"):
        inputs.read_prose(str(tmp_path / "a.parquet"))


def test_too_many_records_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_RECORDS", 2)
    assert gsm8k.read_problems(saved(tmp_path, "a.jsonl", JSONL)) == PROBLEMS
    with pytest.raises(ValueError, match="more than 2 records; give a part of it"):
        gsm8k.read_problems(saved(tmp_path, "a.jsonl", JSONL * 2))


def test_the_default_prose_fills_the_default_samples():
    assert len(inputs.read_prose(None).split()) > 45000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", b"caf\xe9 au lait", "save it as UTF-8"),
        ("a.jsonl", "\n", "holds no records"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"', "line 2 must be a JSON object"),
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}', 'line 3 needs text in "text"'),
        ("a.parquet", "text", "not a Parquet file"),
    ],
)
def test_bad_prose_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        inputs.read_prose(saved(tmp_path, name, content))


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
