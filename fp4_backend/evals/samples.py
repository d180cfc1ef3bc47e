"""The start of the user's text or traffic as tokens or as replies, and cutting tokens into equal samples."""

import sys
from collections.abc import Iterator
from itertools import chain, islice

from fp4_backend.evals import inputs, traffic
from fp4_backend.evals.chat import Exchange, encode_chat, encode_last_reply
from fp4_backend.evals.settings import MIN_SAMPLE_LENGTH
from fp4_backend.evals.traffic import Conversation
from fp4_backend.integrations.vllm.tools.local import ModelFacts

# Text is tokenised in long runs, since a seam can change the tokens beside it.
_MAX_CHARACTERS_PER_TOKEN = 16
_MAX_RUN_CHARACTERS = 1 << 20
_MAX_NOTES = 50  # a log may use its data as the names of fields
_MAX_RECORDS_PER_REPLY = 100  # or a corpus of plain text would be read to its end


class Text:
    """It reads up to the first text at once, so that a wrong file is refused before the model is looked at."""

    def __init__(self, source: str | None) -> None:
        self._noted: dict[str, dict[str, None]] = {}  # the places of each, in order
        self._printed = 0
        self._source, self._parts = source, self._read(source)
        for place, part in self._parts:
            if isinstance(part, Conversation) or part.strip():
                self._parts = chain([(place, part)], self._parts)
                return
        self._print_notes()
        raise inputs.no_text(source)

    @property
    def notes(self) -> list[str]:
        """What was left out of the records read so far, or changed."""
        return [
            f"{place}{f' and {len(others)} more' if others else ''}: {note}"
            for note, (place, *others) in self._noted.items()
        ]

    def take(self, model: ModelFacts, wanted: int) -> list[int]:
        """Its first tokens. Records of plain text are joined by blank lines, and conversations by nothing."""
        tokens: list[int] = []
        run = ""
        for place, part in self._parts:
            encoded, notes = encode_chat(model.tokenizer, part) if isinstance(part, Conversation) else (part, [])
            self._note(place, notes)
            if isinstance(encoded, list):
                tokens += model.encode(run.strip()) + encoded
                run = ""
            else:
                run += f"{encoded.strip()}\n\n" if place else encoded
                run = run if tokens else run.lstrip()
            while len(tokens) < wanted and len(run) > (length := _run_length(wanted - len(tokens))):
                tokens += model.encode(run[:length])
                run = run[length:]
            if len(tokens) >= wanted:
                break
        else:
            tokens += model.encode(run.rstrip())
        self._print_notes()
        if len(tokens) < MIN_SAMPLE_LENGTH:
            raise ValueError(f"the text has {len(tokens)} tokens, and needs {MIN_SAMPLE_LENGTH}; give a longer --text")
        return tokens[:wanted]

    def replies(self, model: ModelFacts, wanted: int, longest: int, max_length: int) -> list[Exchange]:
        """The last of each conversation, from the file's start. A reply is cut to fit, but a prompt never is."""
        exchanges: list[Exchange] = []
        for place, part in islice(self._read(self._source), wanted * _MAX_RECORDS_PER_REPLY):
            if not place or len(exchanges) == wanted:
                break
            found, notes = encode_last_reply(model.tokenizer, part) if isinstance(part, Conversation) else (None, [])
            self._note(place, notes)
            if found and len(found.prompt) >= max_length:
                self._note(place, [f"a reply was left out, since its prompt fills the limit of {max_length} tokens"])
            elif found:
                exchanges.append(Exchange(found.prompt, found.reply[: min(longest, max_length - len(found.prompt))]))
        self._print_notes()
        return exchanges

    def _read(self, source: str | None) -> Iterator[tuple[str, str | Conversation]]:
        """Records with their places, or chunks of one text with none."""
        if source is None:
            yield "", inputs.python_reference()
        elif not source.lower().endswith(inputs.RECORD_SUFFIXES):
            yield from (("", chunk) for chunk in inputs.read_chunks(source))
        else:
            for place, record in inputs.read_records(source, traffic.FIELDS):
                document, notes = traffic.read_record(place, record)
                self._note(place, notes)
                if document:
                    yield place, document

    def _print_notes(self) -> None:
        for note in self.notes[self._printed :]:
            print(f"Note: {note}.", file=sys.stderr)
        self._printed = len(self._noted)

    def _note(self, place: str, notes: list[str]) -> None:
        for note in notes:
            if note not in self._noted and len(self._noted) >= _MAX_NOTES:
                note = "more was left out or changed"
            self._noted.setdefault(note, {})[place] = None


def _run_length(tokens: int) -> int:
    return min(tokens * _MAX_CHARACTERS_PER_TOKEN, _MAX_RUN_CHARACTERS)


def cut_samples(model: ModelFacts, tokens: list[int], count: int, length: int) -> list[list[int]]:
    """Consecutive parts of the text. A short one gives fewer, then shorter, samples, and says so."""
    samples: list[list[int]] = []
    opening, start = model.opening(), 0
    while len(samples) < count:
        start += bool(opening) and tokens[start : start + 1] == opening  # a conversation brings its own
        sample = opening + tokens[start : (start := start + length - len(opening))]
        if samples and len(sample) < length:
            break
        samples.append(sample)
    if (len(samples), len(samples[0])) != (count, length):
        print(f"The text gives {len(samples)} x {len(samples[0])} tokens, not {count} x {length}.", file=sys.stderr)
    return samples
