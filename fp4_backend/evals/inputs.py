"""The user's files, local or on the hub, read as far as they are needed: plain text, JSONL, a JSON list or Parquet."""

import io
import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from webencodings import iter_decode

from fp4_backend.options import check_file, user_path

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
MAX_RECORD_SIZE = 64 << 20  # in characters; a request may hold images
_CHUNK_BYTES = 1 << 16
_HUB_PREFIX = "hf://"
_HUB_FILE = re.compile(r"hf://datasets/([^/]+/[^/]+)/(.+)")
_RECORD_START = re.compile(r"[^\s\[\],]")


class HubUnreachableError(ValueError):
    pass


def python_reference() -> str:
    """The default text, which Python ships with."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys(line for topic in topics.values() for line in topic.split("\n\n")))


def read_text(source: str) -> str:
    """All of a plain text, whatever the file is named."""
    if not (text := "".join(read_chunks(source)).strip()):
        raise no_text(source)
    return text


def no_text(source: str | None) -> ValueError:
    return ValueError(f"{source!r} holds no text; give a file with some")


def read_chunks(source: str) -> Iterator[str]:
    """A byte order mark tells UTF-16 from UTF-8."""
    cause = "it is compressed, in another encoding, cut within a character, or UTF-16 with no byte order mark"
    refusal = ValueError(f"{source!r} is not UTF-8 text: {cause}; save it as UTF-8")
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    with _locate(source).open("rb") as file:
        try:
            for chunk in iter_decode(iter(partial(file.read, _CHUNK_BYTES), b""), "utf-8", "strict")[0]:
                if "\0" in chunk:
                    raise refusal
                if text := line_ends.decode(chunk):
                    yield text
        except UnicodeError:
            raise refusal from None


def read_records(source: str, fields: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place for messages.

    Parquet columns that are not among the `fields` are left unread, and those that can hold text show as `...`.
    """
    place = None
    for place, record in _parquet_rows(source, fields) if source.lower().endswith(".parquet") else _json_values(source):
        if not isinstance(record, dict):
            raise ValueError(f"{place} must be a JSON object, not {type(record).__name__}")
        yield place, given_fields(record)
    if place is None:
        raise ValueError(f"{source!r} holds no records; give a file with at least one")


def given_fields(record: dict[str, Any]) -> dict[str, Any]:
    """By their names in lower case. A table fills its gaps with nulls, so those count as missing."""
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def check_encodable(value: Any) -> Any:
    """JSON can spell half a surrogate pair, which would crash the tokenizer."""
    json.dumps(value, ensure_ascii=False).encode()
    return value


def _locate(source: str) -> Path:
    path = _download(source) if source.startswith(_HUB_PREFIX) else user_path(source)
    try:
        check_file(path)
    except (OSError, ValueError) as error:
        remedy = "give a path, or hf://datasets/OWNER/NAME/FILE"
        raise ValueError(f"{source!r} is not a file: {getattr(error, 'strerror', error)}; {remedy}") from None
    return path


def _download(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    if not (match := _HUB_FILE.fullmatch(source)):
        raise ValueError(f"{source!r} is not understood; write hf://datasets/OWNER/NAME/FILE")
    try:
        return Path(hf_hub_download(match[1], match[2], repo_type="dataset"))
    except Exception as error:  # the client's transport has its own exceptions
        raise HubUnreachableError(f"cannot download {source} ({type(error).__name__}); give a local file") from None


def _json_values(source: str) -> Iterator[tuple[str, Any]]:
    """Values that follow each other or form a list, on one line each or not.

    Streaming parsers refuse the NaN and -Infinity that Python writes into logs, and name no line.
    """
    chunks, decoder = read_chunks(source), json.JSONDecoder()
    text, start, line, count = "", 0, 1, 0
    while True:
        found = _RECORD_START.search(text, start)
        line += text.count("\n", start, start := found.start() if found else len(text))
        try:
            value, end = decoder.raw_decode(text, start)
            check_encodable(value)
        except json.JSONDecodeError as error:
            # No token spans lines, so only a fault on the last line can be where the chunk was cut.
            fits, is_cut = len(text) - start <= MAX_RECORD_SIZE, "\n" not in text[error.pos :]
            if fits and is_cut and (more := "".join(islice(chunks, 1 + (len(text) - start) // _CHUNK_BYTES))):
                text, start = text[start:] + more, 0
                continue
            if not found:
                return
            cause = error.msg if fits else f"{error.msg}, or a record is over {MAX_RECORD_SIZE >> 20} MiB"
            raise _invalid(source, line + text.count("\n", start, error.pos), cause) from None
        except (ValueError, RecursionError) as error:
            cause = "half a surrogate pair" if isinstance(error, UnicodeError) else "a value is too long or too deep"
            raise _invalid(source, line, cause) from None
        count += 1
        yield f"{source!r}, record {count} on line {line}", value
        line, start = line + text.count("\n", start, end), end


def _invalid(source: str, line: int, cause: str) -> ValueError:
    return ValueError(f"{source!r}, line {line} is not valid JSON ({cause}); write one whole object a line")


def _parquet_rows(source: str, fields: Collection[str]) -> Iterator[tuple[str, Any]]:
    from fp4_backend.evals import parquet

    try:
        for number, row in enumerate(parquet.read_rows(_locate(source), fields, MAX_RECORD_SIZE), 1):
            yield f"{source!r}, row {number}", row
    except parquet.TooLargeError:
        raise ValueError(f"{source!r} has rows of more than {MAX_RECORD_SIZE >> 20} MiB; give shorter ones") from None
    except parquet.DamagedError:
        raise ValueError(f"{source!r} is not a Parquet file, or is damaged; download or export it again") from None
