"""The user's text and records: plain text, JSONL, a JSON list or Parquet, from a file or the hub."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 1 << 30
_HUB_PREFIX = "hf://"
_HUB_FILE = re.compile(r"hf://datasets/([^/]+/[^/]+)/(.+)")
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")


class HubUnreachableError(ValueError):
    pass


def read_prose(source: str | None) -> str:
    """Records are joined by blank lines. With no source, it is the Python reference that Python ships with."""
    if source is None:
        from pydoc_data.topics import topics

        return "\n\n".join(dict.fromkeys(line for topic in topics.values() for line in topic.split("\n\n")))
    if source.lower().endswith(_RECORD_SUFFIXES):
        prose = "\n\n".join(filter(None, (_text_of(*entry).strip() for entry in read_records(source))))
    else:
        prose = _decode(_locate(source), source).strip()
    if not prose:
        raise ValueError(f"{source!r} holds no text")
    return prose


def read_records(source: str) -> list[tuple[str, dict[str, Any]]]:
    """Each record with its place for messages, and with its field names in lower case."""
    path = _locate(source)
    entries = _parquet_rows(path, source) if source.lower().endswith(".parquet") else _json_values(path, source)
    records = []
    for place, record in entries:
        if not isinstance(record, dict):
            raise ValueError(f"{place} must be a JSON object, not {type(record).__name__}")
        records.append((place, {name.strip().lower(): value for name, value in record.items()}))
    if not records:
        raise ValueError(f"{source!r} holds no records")
    return records


def _text_of(place: str, record: dict[str, Any]) -> str:
    parts = (
        [record["text"]] if "text" in record else [record[name] for name in ("prompt", "completion") if name in record]
    )
    if not parts and isinstance(record.get("messages"), list):
        parts = [(turn.get("content") or "") if isinstance(turn, dict) else None for turn in record["messages"]]
    if not parts or not all(isinstance(part, str) for part in parts):
        raise ValueError(f'{place} needs text in "text", in "prompt" and "completion", or in "messages"')
    return "\n".join(parts)


def _locate(source: str) -> Path:
    path = _download(source) if source.startswith(_HUB_PREFIX) else Path(source).expanduser()
    if not path.is_file():
        raise ValueError(f"{source!r} is not a file; give a path, or hf://datasets/OWNER/NAME/FILE")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{source!r} is larger than {MAX_FILE_BYTES >> 30} GiB; give a part of it")
    return path


def _download(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    if not (match := _HUB_FILE.fullmatch(source)):
        raise ValueError(f"{source!r} is not understood; write hf://datasets/OWNER/NAME/FILE")
    try:
        return Path(hf_hub_download(match[1], match[2], repo_type="dataset"))
    except Exception as error:  # the client's transport has its own exceptions
        raise HubUnreachableError(f"cannot download {source} ({type(error).__name__}); give a local file") from None


def _decode(path: Path, source: str) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{source!r} is not UTF-8 or UTF-16 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_values(path: Path, source: str) -> Iterator[tuple[str, Any]]:
    """Values that follow each other, on one line each or not. A list stands for its items."""
    text, decoder, line, position = _decode(path, source), json.JSONDecoder(), 1, 0
    next_value = re.compile(r"\S")
    while found := next_value.search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
            json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair would crash the tokenizer
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", type(error).__name__)
            raise ValueError(f"{source!r}, line {where} is not valid JSON ({cause}); write one object a line") from None
        if isinstance(value, list):
            yield from ((f"{source!r}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{source!r}, line {line}", value
        line += text.count("\n", found.start(), position)


def _parquet_rows(path: Path, source: str) -> Iterator[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        rows = parquet.read_table(path).to_pylist()
    except (ArrowException, OSError):
        raise ValueError(f"{source!r} is not a Parquet file, or is damaged") from None
    return ((f"{source!r}, row {number}", row) for number, row in enumerate(rows, 1))
