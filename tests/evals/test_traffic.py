"""Logs in each format, through chat templates that keep, drop or reject their parts."""

import copy
import json
import shutil
from importlib import resources

import pyarrow.parquet
import pytest
from transformers import AutoTokenizer, MistralCommonBackend

from fp4_backend.evals import samples
from fp4_backend.evals.chat import NO_TEMPLATE
from fp4_backend.integrations.vllm.tools.local import ModelFacts
from tests.models import MODEL

ASKED, ANSWERED = "Which way is the ferry?", "Past the chapel, then left."
USER, ASSISTANT = {"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}
REQUEST = {"model": "m", "messages": [USER], "temperature": 0.5}
RESPONSE = {"id": "r", "object": "chat.completion", "choices": [{"message": ASSISTANT, "finish_reason": "stop"}]}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "timetable", "arguments": '{"pier": "Nörth"}'}}
AGENT = {
    "tools": [{"type": "function", "function": {"name": "timetable", "description": "Sailings", "parameters": {}}}],
    "messages": [
        {"role": "developer", "content": "Be exact."},
        {"role": "user", "content": "When is the next one?"},
        {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Noon sharp"},
        {"role": "assistant", "content": "<think>That is soon.</think>At twelve."},
        {"role": "critic", "content": "Too terse."},
        USER,
        ASSISTANT,
    ],
}
PIECES = ["Sailings", "Be exact.", "When is the next", "Look it up.", "Nörth", "Noon sharp", "That is soon."]
PIECES += ["At twelve.", "Too terse.", ASKED, ANSWERED]

EACH = "{% for m in messages %}BODY{% endfor %}"
COMPLETE = "{{ tools | tojson if tools }}" + EACH.replace(
    "BODY",
    "[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}"
    "{% for name, value in call.function.arguments.items() %}({{ name }}={{ value }}){% endfor %}{% endfor %}",
)
TEMPLATES = {  # with the changes that each needs
    "complete": (COMPLETE, []),
    "drops reasoning": (COMPLETE.replace("{{ m.reasoning_content }}", ""), ["reasoning"]),
    "cuts at a tag": (COMPLETE.replace("m.content", "m.content.split('</think>')[-1]"), ["reasoning"]),
    "reads only parts": (COMPLETE.replace("m.content", "m.content[0].text"), []),
    "drops tools": (EACH.replace("BODY", "{{ m.content }}"), ["reasoning", "tools"]),
    "drops a role": (EACH.replace("BODY", "{{ m.content if m.role != 'tool' }}"), ["reasoning", "tools", "merged"]),
    "wants turns to alternate": (
        EACH.replace("BODY", "{{ m.content if (m.role == 'user') == loop.index % 2 else raise_exception('no') }}"),
        ["reasoning", "tools", "merged"],
    ),
    "keeps only the last turn": ("{{ messages[-1].content }}", [NO_TEMPLATE]),
    "none": (None, [NO_TEMPLATE]),
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def read(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(samples, "MIN_SAMPLE_LENGTH", 1)

    def read(*records, tokenizer=tokenizer, name="log.jsonl"):
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), tmp_path / name)
        else:
            (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        text = samples.Text(str(tmp_path / name))
        return tokenizer.decode(text.take(ModelFacts(8192, "bfloat16", tokenizer), 10_000)), text.notes

    return read


def with_template(tokenizer, template):
    changed = copy.copy(tokenizer)
    changed.chat_template = template
    return changed


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"Messages": [USER, ASSISTANT], "text": None},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in (USER, ASSISTANT)]},
        {"messages": [USER, {"role": "assistant", "content": None, "refusal": ANSWERED}]},
        {"messages": json.dumps([USER, ASSISTANT])},
        {"id": "7", "conversations": [{"from": "human", "value": ASKED}, {"from": "GPT", "value": ANSWERED}]},
        {"prompt": ASKED, "response": ANSWERED},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"prompt": [USER], "completion": ANSWERED},
        {"instruction": ASKED, "input": "", "output": ANSWERED},
        {"messages": [USER], "response": ASSISTANT},
        {"request": REQUEST, "response": RESPONSE},
        {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
        {"request": {"method": "POST", "body": json.dumps(REQUEST)}, "response": {"body": json.dumps(RESPONSE)}},
        {"custom_id": "1", "url": "/v1/chat/completions", "body": REQUEST, "response": {"body": RESPONSE}},
        REQUEST | RESPONSE,
    ],
)
def test_each_format_gives_the_conversation_that_the_model_would_see(read, tokenizer, record, name):
    assert read(record, record, name=name) == (2 * tokenizer.apply_chat_template([USER, ASSISTANT], tokenize=False), [])


def test_batch_files_give_their_halves_and_name_a_failed_request(read, tokenizer):
    template = with_template(tokenizer, COMPLETE)
    assert read({"custom_id": "1", "method": "POST", "body": REQUEST}, tokenizer=template) == (f"[user]{ASKED}", [])
    failed = {"custom_id": "2", "response": None, "error": {"message": "Expired"}}
    text, notes = read(failed, {"response": {"status_code": 200, "body": RESPONSE}, "error": None}, tokenizer=template)
    assert text == f"[assistant]{ANSWERED}"
    assert [note.partition("line 1: ")[2] for note in notes] == ["the field 'error' was not read", "no text was found"]


def test_the_completions_api_takes_no_template(read):
    answered = {"request": {"prompt": ASKED}, "response": {"choices": [{"text": ANSWERED, "finish_reason": "stop"}]}}
    assert read({"url": "/v1/completions", "body": {"prompt": "Once"}}, answered) == (
        f"Once\n\n{ASKED}\n{ANSWERED}",
        [],
    )


def test_text_wins_over_a_prompt_and_token_ids_are_not_taken_for_text(read):
    text, notes = read({"prompt": ASKED, "text": ANSWERED}, {"prompt": [504, 28]})
    assert text == ANSWERED
    assert [note.rpartition(": ")[2] for note in notes[:2]] == [
        "the field 'prompt' was not read",
        "token ids were left out",
    ]


def test_an_answer_in_json_stays_text(read):
    answer = '{"content": "x", "role": "y"}'
    assert answer in read({"prompt": ASKED, "response": answer})[0]


@pytest.mark.parametrize(("template", "changes"), TEMPLATES.values(), ids=TEMPLATES)
def test_no_template_loses_a_piece_and_each_change_is_named(read, tokenizer, template, changes):
    text, notes = read(AGENT, tokenizer=with_template(tokenizer, template))
    assert [text.count(piece) for piece in PIECES] == [1] * len(PIECES)
    assert sorted(PIECES[2:], key=text.index) == PIECES[2:]
    assert all(change in note for change, note in zip(changes, notes, strict=True))
    assert ("timetable(pier=Nörth)" in text) == (changes in ([], ["reasoning"]))


def test_a_dropped_turn_is_noticed_although_its_words_stand_elsewhere(read, tokenizer):
    template = with_template(tokenizer, EACH.replace("BODY", "{{ m.content if m.role != 'system' }}"))
    text, _ = read({"messages": [USER | {"role": "system"}, USER]}, tokenizer=template)
    assert text.count(ASKED) == 2


def test_mistrals_tokenizer_takes_a_final_answer(read, tmp_path):
    shutil.copy(resources.files("mistral_common") / "data/mistral_instruct_tokenizer_241114.model.v7", tmp_path)
    mistral = MistralCommonBackend(next(tmp_path.glob("*.v7")))
    text, notes = read(REQUEST | RESPONSE, tokenizer=mistral)
    assert (text.startswith("<s>[INST]"), "chapel" in text, notes) == (True, True, [])


def test_arguments_that_are_no_json_are_kept(read, tokenizer):
    broken = {"role": "assistant", "function_call": {"name": "timetable", "arguments": "{pier: 3"}}
    assert "{pier: 3" in read({"messages": [USER, broken]}, tokenizer=with_template(tokenizer, COMPLETE))[0]


def test_whatever_is_not_read_is_named_with_its_first_place(read, capsys):
    parts = [{"type": "image_url", "image_url": {"url": "pier.png"}}, {"type": "text", "text": ASKED}]
    record = {"messages": [{"role": "user", "content": parts, "aside": "psst"}], "Verdict": ["good"], "stars": 5}
    text, notes = read({"text": "First"}, record, record)
    assert text.count(ASKED) == 2
    assert [note.partition("log.jsonl', record 2 on line 2 and 1 more: ")[2] for note in notes] == [
        "parts of type 'image_url' were left out",
        "the field 'aside' was not read",
        "the field 'verdict' was not read",
    ]
    assert capsys.readouterr().err.splitlines() == [f"Note: {note}." for note in notes]


def test_a_sample_has_one_bos_at_its_start(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, add_bos_token=True, bos_token="<|endoftext|>")
    tokenizer.chat_template = "{{ bos_token }}" + COMPLETE
    model, whole = ModelFacts(8192, "bfloat16", tokenizer), f"<|endoftext|>[user]{ASKED}[assistant]{ANSWERED}"
    assert model.opening() == [tokenizer.bos_token_id]
    (tmp_path / "log.json").write_text(json.dumps([REQUEST | RESPONSE] * 9))
    tokens = samples.Text(str(tmp_path / "log.json")).take(model, 1000)
    assert [*map(tokenizer.decode, samples.cut_samples(model, tokens, 3, len(model.encode(whole))))] == [whole] * 3


def replies(tmp_path, tokenizer, *records, wanted=9, longest=999, max_length=999):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    text = samples.Text(str(tmp_path / "log.jsonl"))
    found = text.replies(ModelFacts(8192, "bfloat16", tokenizer), wanted, longest, max_length)
    return [tuple(map(tokenizer.decode, exchange)) for exchange in found], text.notes


def test_a_reply_follows_the_prompt_that_a_server_would_have_made(tmp_path, tokenizer):
    unanswered = {"messages": [USER, ASSISTANT, USER]}
    found, notes = replies(tmp_path, tokenizer, {"text": "Prose"}, REQUEST, RESPONSE, REQUEST | RESPONSE, unanswered)
    prompt = tokenizer.apply_chat_template([USER], tokenize=False, add_generation_prompt=True)
    assert (found, notes) == ([(prompt, f"{ANSWERED}<|im_end|>\n")] * 2, [])


@pytest.mark.parametrize(("template", "changes"), TEMPLATES.values(), ids=TEMPLATES)
def test_a_reply_has_its_reasoning_and_calls_and_nothing_of_the_prompt(tmp_path, tokenizer, template, changes):
    record = AGENT | {"messages": AGENT["messages"][:4]}
    found, _ = replies(tmp_path, with_template(tokenizer, template), record)
    assert len(found) == (changes != [NO_TEMPLATE])
    for prompt, reply in found:
        assert [piece for piece in PIECES if piece in prompt] == PIECES[:3]
        assert [piece for piece in PIECES if piece in reply] == PIECES[3:5]


def test_replies_are_cut_to_fit_but_prompts_are_not(tmp_path, tokenizer):
    long = {"prompt": ASKED * 20, "response": ANSWERED}
    found, (note,) = replies(tmp_path, tokenizer, long, *[REQUEST | RESPONSE] * 3, wanted=2, longest=2, max_length=80)
    assert [reply for _, reply in found] == ["Past the"] * 2
    assert note.endswith("line 1: a reply was left out, since its prompt fills the limit of 80 tokens")
