"""The user's text and records: plain text, JSONL, a JSON list or Parquet, from a file or the hub."""

import codecs
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fp4_backend.config import user_path

MAX_FILE_BYTES = 1 << 30
MAX_RECORDS = 1 << 22  # each takes some hundred bytes of memory, however short it is
_HUB_PREFIX = "hf://"
_HUB_FILE = re.compile(r"hf://datasets/([^/]+/[^/]+)/(.+)")
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_TEXT_FIELDS = ("text", "prompt", "completion", "messages")


class HubUnreachableError(ValueError):
    pass


def read_prose(source: str | None) -> str:
    """Records are joined by blank lines. With no source, it is the Python reference that Python ships with."""
    if source is None:
        from pydoc_data.topics import topics

        return "\n\n".join(dict.fromkeys(line for topic in topics.values() for line in topic.split("\n\n")))
    if not source.lower().endswith(_RECORD_SUFFIXES):
        return read_text(source).strip()
    texts = (_text_of(*entry).strip() for entry in read_records(source, _TEXT_FIELDS))
    return _unless_blank("\n\n".join(filter(None, texts)), source)


def read_text(source: str) -> str:
    """Plain text, whatever the file is named."""
    return _unless_blank(_decode(_locate(source), source), source)


def read_records(source: str, fields: Collection[str] | None = None) -> list[tuple[str, dict[str, Any]]]:
    """Each record with its place for messages, and with its field names in lower case.

    Parquet columns that are not among the `fields` are left unread.
    """
    path, is_parquet = _locate(source), source.lower().endswith(".parquet")
    records: list[tuple[str, dict[str, Any]]] = []
    for place, record in _parquet_rows(path, source, fields) if is_parquet else _json_values(path, source):
        if not isinstance(record, dict):
            raise ValueError(f"{place} must be a JSON object, not {type(record).__name__}")
        if len(records) == MAX_RECORDS:
            raise ValueError(f"{source!r} has more than {MAX_RECORDS:,} records; give a part of it")
        records.append((place, {name.strip().lower(): value for name, value in record.items()}))
    if not records:
        raise ValueError(f"{source!r} holds no records; give a file with at least one")
    return records


def _unless_blank(text: str, source: str) -> str:
    if not text or text.isspace():
        raise ValueError(f"{source!r} holds no text; give a file with some")
    return text


def _text_of(place: str, record: dict[str, Any]) -> str:
    given = {name: value for name, value in record.items() if value is not None}  # a table fills gaps with nulls
    parts = [given["text"]] if "text" in given else [given[name] for name in ("prompt", "completion") if name in given]
    if not parts and isinstance(record.get("messages"), list):
        parts = [(turn.get("content") or "") if isinstance(turn, dict) else None for turn in record["messages"]]
    if not parts or not all(isinstance(part, str) for part in parts):
        raise ValueError(f'{place} needs text in "text", in "prompt" and "completion", or in "messages"')
    return "\n".join(parts)


def _locate(source: str) -> Path:
    path = _download(source) if source.startswith(_HUB_PREFIX) else user_path(source)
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
        # This drops half a character at the end, as `head -c` leaves it.
        text = codecs.getincrementaldecoder(json.detect_encoding(content))().decode(content)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{source!r} is not UTF-8 or UTF-16 text; unpack it if it is compressed, or save it as UTF-8")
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
            place = f"{source!r}, line {getattr(error, 'lineno', line)}"
            other = "half a surrogate pair" if isinstance(error, UnicodeError) else "a value is too long or too deep"
            cause = getattr(error, "msg", other)
            raise ValueError(f"{place} is not valid JSON ({cause}); write one whole object a line") from None
        if isinstance(value, list):
            yield from ((f"{source!r}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{source!r}, line {line}", value
        line += text.count("\n", found.start(), position)


def _parquet_rows(path: Path, source: str, fields: Collection[str] | None) -> Iterator[tuple[str, Any]]:
    from fp4_backend.evals import parquet

    try:
        rows = parquet.read_rows(path, fields, MAX_RECORDS, MAX_FILE_BYTES)
    except parquet.TooLargeError:
        limits = f"{MAX_FILE_BYTES >> 30} GiB or {MAX_RECORDS:,} records"
        raise ValueError(f"{source!r} unpacks to more than {limits}; give a part of it") from None
    except parquet.DamagedError:
        raise ValueError(f"{source!r} is not a Parquet file, or is damaged; download or export it again") from None
    return ((f"{source!r}, row {number}", row) for number, row in enumerate(rows, 1))
