"""Chats, prompts with answers, and labeled texts, from the file to the tokens."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import entangle
from entangle.data.texts import chats, tokens
from entangle.data.texts.records import read_text_column
from entangle.messages import notes_among
from entangle.plan import loading
from entangle.settings.config import Settings

ASKED = {"role": "user", "content": "a b"}
ANSWERED = {"role": "assistant", "content": "c"}


def task_of(source, **fields):
    config = entangle.default_config()
    config.update_from_flattened_dict({k.replace("_", ".", 1): v for k, v in fields.items()})
    return loading.load_task(Settings(config), source)


def lines(tmp_path, *records):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED, ANSWERED]},
        {"messages": [ASKED, {"role": "Assistant", "content": [{"type": "text", "text": " c"}]}]},
        {"conversations": [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]},
        {"prompt": "a b", "response": "c"},
        {"Question": "a b", "Answer": "c"},
        {"instruction": "a", "input": "b", "output": "c"},
    ],
)
def test_the_model_reads_its_template_and_is_scored_on_the_answer_alone(hub, tmp_path, record):
    model = str(hub / "llama/base")
    dataset = task_of(lines(tmp_path, record), model_pretrained=model, data_length=12).dataset
    # <s> user : a b </s> <s> assistant : c </s>
    assert dataset.inputs[0].tolist() == [0, 6, 5, 18, 19, 1, 0, 7, 5, 20, -1, -1]
    assert np.maximum(dataset.labels[0], -1).tolist() == [*[-1] * 8, 20, 1, -1, -1]


def test_a_table_of_prompts_keeps_its_authors_and_a_model_without_a_template_gets_one(tmp_path):
    (tmp_path / "a.csv").write_text('ask,reply,by\n"x, y?",no,ann\nz?,,bo\nw?,yes,cy\n')
    task = task_of(tmp_path / "a.csv", data_prompt="ask", data_text="reply", data_group="by")
    assert bytes(task.dataset.inputs[0, 1:25].tolist()) == b"user: x, y?\nassistant: n"
    assert task.captions(np.arange(2)).tolist() == ["no\n", "yes\n"]
    assert task.dataset.people.tolist() == ["ann", "cy"]
    assert "no chat template" in notes_among(task.dataset.notices)[0]


@given(st.lists(st.tuples(st.text("ab é"), st.text("xy é").filter(str.strip)), min_size=1))
def test_exactly_the_answers_count_and_the_model_reads_the_whole_chat(turns):
    chat = chats.Chat(tuple(message for turn in turns for message in chats.pair(*turn).messages))
    labels = np.array([tokens.encode_chat(chat, chats.Template(), tokens.Bytes())])
    assert tokens.text_of(labels, tokens.Bytes()) == "".join(f"{a}\n" for _, a in turns)
    whole = "".join(f"{m['role']}: {m['content']}\n" for m in chat.messages).encode()
    assert tokens.inputs_for(labels, 256)[0].tolist() == [256, *whole[:-1]]


def test_a_template_can_mark_answers_but_cannot_reach_python():
    chat = chats.pair("q", "a")
    marking = (
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    )
    assert chats.Template(marking).render(chat) == ("qa", [(1, 2)])
    with pytest.raises(entangle.UsageError, match="unsafe"):
        chats.Template("{{ messages.__class__.__mro__ }}").render(chat)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"messages": [ASKED]}], "no answer by the role assistant"),
        ([{"messages": ["hello"]}], "line 1: The record holds a list that is no chat"),
        ([{"messages": [{"role": "user", "content": [{"image": "x"}]}]}], "other than text"),
        (
            [{"messages": [ASKED, ANSWERED]}, {"messages": "hi"}],
            "mix chats with plain texts, as on line 2",
        ),
        ([{"prompt": "long " * 20, "completion": "c"}], "no part of an answer.*data.length"),
        ([{"text": f"{'same ' * 20}{n}"} for n in range(50)], "1 of 50.*data.length"),
    ],
)
def test_bad_records_are_refused_with_their_cause(tmp_path, records, message):
    with pytest.raises(entangle.UsageError, match=message):
        task_of(lines(tmp_path, *records))


def test_a_study_that_is_short_of_texts_says_that_data_length_dropped_them():
    config = entangle.default_config()
    config.data.pool = 60
    with pytest.raises(entangle.UsageError, match=r"Dropped 60 texts .* data\.length"):
        entangle.run_study(config, data=[f"{n % 40}{' same' * 20}{n}" for n in range(100)])


def test_labeled_texts_fit_between_the_encoders_own_tokens(hub, tmp_path):
    rows = ["note;mood;by", "a b c d;sad;ann", "b;glad;bo", "c;;bo", ";sad;cy", "b;sad;cy"]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    fields = {"data_text": "note", "data_label": "mood", "data_group": "by", "data_length": 5}
    dataset = task_of(tmp_path / "a.csv", model_pretrained=str(hub / "bert/base"), **fields).dataset
    assert dataset.inputs.tolist() == [[0, 18, 19, 20, 1], [0, 19, 1, -1, -1]]
    assert [dataset.classes[label] for label in dataset.labels] == ["sad", "glad"]
    assert (dataset.rows.tolist(), dataset.people.tolist()) == ([2, 3], ["ann", "bo"])
    assert "Dropped 1 text with no label." in notes_among(dataset.notices)
    with pytest.raises(entangle.UsageError, match="is for texts, and these are labeled texts"):
        task_of(tmp_path / "a.csv", model_pretrained=str(hub / "llama/base"), **fields)


@pytest.mark.parametrize("name", ["a.parquet", "a.json", "a.csv"])
def test_any_table_of_chats_gives_the_same_messages_with_its_system_prompt(tmp_path, name):
    frame = pd.DataFrame({"system": ["be brief"], "talk": [[ASKED, ANSWERED]]})
    if name == "a.parquet":
        frame.to_parquet(tmp_path / name)
    elif name == "a.json":
        frame.to_json(tmp_path / name, orient="records")
    else:
        frame.assign(talk=frame.talk.map(json.dumps)).to_csv(tmp_path / name, index=False)
    (chat,) = read_text_column(tmp_path / name, text="talk").chats
    assert chat.messages == ({"role": "system", "content": "be brief"}, ASKED, ANSWERED)


def test_an_answer_is_found_where_a_tools_result_must_follow_its_call():
    strict = (
        "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}<{{ m.tool_calls[0].name }}>"
        "{% endif %}{% if m.role == 'tool' %}{{ loop.previtem.tool_calls[0].name }}{% endif %}"
        "{% endfor %}"
    )
    calling = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    chat = chats.Chat((ASKED, calling, {"role": "tool", "content": "r"}))
    text, ((start, _),) = chats.Template(strict).render(chat)
    assert (text, start) == ("a b<f>rf", 4)


def test_without_verbatim_a_chat_is_its_trimmed_turns(tmp_path):
    record = {"instruction": " a", "input": "b ", "output": " c ", "history": [["d", "e"]]}
    labels = task_of(lines(tmp_path, record), data_verbatim=False).dataset.labels[0]
    text = tokens.text_of(tokens.with_prompts(labels), tokens.Bytes())
    assert text == "user: a\n\nb\nassistant: c\n"
