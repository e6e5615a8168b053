"""Each layout that TRL or LLaMA-Factory documents is read, or is refused by name."""

import json

import numpy as np
import pandas as pd
import pytest

import entangle
from entangle.data.texts import chats, records, tokens
from entangle.plan import loading
from entangle.settings.config import Settings
from entangle.weights.hub import blind_spots


def user(content, **further):
    return {"role": "user", "content": content, **further}


def assistant(content, **further):
    return {"role": "assistant", "content": content, **further}


def said(role, value):
    return {"from": role, "value": value}


CHAT = [user("Q"), assistant("A")]
OTHER = [user("Q"), assistant("B")]
TURN = "<|turn|>user\nQ<|end|><|turn|>assistant\n"
ANSWERED = f"{TURN}«A<|end|>»"
REJECTED = ["the field rejected"]
CALL = {"name": "f", "arguments": {"n": 1}}
CALLING = assistant("", tool_calls=[{"type": "function", "function": CALL}])


@pytest.fixture
def read(root, tmp_path):
    """Returns the text that the model reads, with what counts in «», and the unread parts."""

    def read(record):
        config = entangle.default_config()
        config.model.pretrained = str(root / "tests/reference/texts/base")
        config.data.tokenizer = str(root / "tests/reference/texts/adapter")
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        task = loading.load_task(Settings(config), tmp_path / "a.jsonl")
        labels = np.r_[tokens.context(task.encoder.start), task.dataset.labels[0], tokens.PADDING]
        special = {256: "<|turn|>", 257: "<|end|>"}
        text = ""
        for before, label in zip(np.r_[-1, labels], labels, strict=False):
            token = int(tokens.with_prompts(label))
            text += "" if (before >= 0) == (label >= 0) else "«" if label >= 0 else "»"
            text += (
                "" if token < 0 else special.get(token) or task.dataset.tokenizer.decode([token])
            )
        return text, [part for each in blind_spots(task) for part in each.fields["parts"]]

    return read


@pytest.mark.parametrize(
    ("record", "text", "unread"),
    [
        ({"text": " A b"}, " «A b»", []),
        ({"messages": CHAT, "id": "c-1", "prompt": "Q", "images": []}, ANSWERED, []),
        ({"prompt": "Q", "completion": " A"}, "Q« A<|end|>»", []),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, ANSWERED, []),
        ({"prompt": [*OTHER, user("Q")], "completion": CHAT[1:]}, f"{TURN}B<|end|>{ANSWERED}", []),
        ({"prompt": "Q", "chosen": " A", "rejected": " B"}, "Q« A<|end|>»", REJECTED),
        ({"chosen": "Q A", "rejected": "Q B"}, "Q« A»", REJECTED),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": OTHER[1:]}, ANSWERED, REJECTED),
        ({"chosen": OTHER + CHAT, "rejected": 2 * OTHER}, f"{TURN}B<|end|>{ANSWERED}", REJECTED),
        ({"prompt": "Q", "chosen": CHAT, "rejected": OTHER}, ANSWERED, REJECTED),
        ({"prompt": "Q", "completion": " A", "label": True}, "Q« A<|end|>»", []),
        ({"instruction": "Q", "input": "", "output": "A"}, ANSWERED, []),
        ({"instruction": "Q", "chosen": "A", "rejected": "B"}, ANSWERED, REJECTED),
        (
            {
                "instruction": "Q",
                "input": "I",
                "output": "A",
                "system": "S",
                "history": [["Q", "B"]],
            },
            f"<|turn|>system\nS<|end|>{TURN}«B<|end|>»<|turn|>user\nQ\nI<|end|>"
            "<|turn|>assistant\n«A<|end|>»",
            [],
        ),
        (
            {
                "conversations": [
                    said("human", "Q"),
                    said("function_call", json.dumps(CALL)),
                    said("observation", "O"),
                    said("gpt", "A"),
                ],
                "tools": '[{"name": "f"}]',
            },
            '<|turn|>tools [{"type": "function", "function": {"name": "f"}}]<|end|>'
            f"{TURN}«({json.dumps(CALL)})<|end|>»<|turn|>tool\nO<|end|>"
            "<|turn|>assistant\n«A<|end|>»",
            [],
        ),
        (
            {
                "conversations": [said("human", "Q")],
                "chosen": said("gpt", "A"),
                "rejected": said("gpt", "B"),
            },
            ANSWERED,
            REJECTED,
        ),
        ({"messages": CHAT, "documents": [{"text": "D"}]}, ANSWERED, ["the field documents"]),
        ({"messages": [user("Q", name="Ann"), CHAT[1]]}, ANSWERED, ["the user's name"]),
        ({"question": "Q", "answer": "A", "why": "It is just so."}, ANSWERED, ["the field why"]),
        ({"text": "A b", "title": "A note on Ann"}, "A« b»", ["the field title"]),
        (
            {"messages": [user("Q"), assistant("A", reasoning_content="R"), *CHAT]},
            2 * ANSWERED,
            ["the assistant's reasoning_content"],
        ),
        (
            {"messages": [user("Q"), assistant("<think>R</think>A"), *CHAT]},
            2 * ANSWERED,
            ["a part of the assistant's content"],
        ),
    ],
)
def test_a_layout_gives_its_text_and_names_what_is_left_out(read, record, text, unread):
    assert read(record) == (text, unread)


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"prompt": "Q"}, "prompt-only"),
        ({"prompt": CHAT[:1]}, "prompt-only"),
        ({"prompt": "Q", "completion": "A", "label": False}, "unpaired preference"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:], "label": False}, "unpaired preference"),
        ({"instruction": "Q", "output": "A", "kto_tag": False}, "KTO"),
        ({"messages": CHAT, "label": False}, "KTO"),
        ({"prompt": "Q", "completions": ["A"], "labels": [True]}, "stepwise supervision"),
        ({"instruction": "Q", "output": "A", "images": ["a.png"]}, "multimodal.*'images'"),
        ({"messages": CHAT, "videos": ["a.mp4"]}, "multimodal.*'videos'"),
        ({"messages": CHAT, "audios": ["a.wav"]}, "multimodal.*'audios'"),
        ({"messages": [user([{"type": "image"}]), CHAT[1]]}, "multimodal"),
        ({"input_ids": [1, 2]}, "already tokenized"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "no list of pairs"),
        ({"messages": CHAT, "tools": "a search"}, "tools: .* not valid JSON"),
    ],
)
def test_any_other_is_refused_by_name(read, record, name):
    with pytest.raises(entangle.UsageError, match=name):
        read(record)


def test_a_template_that_ignores_tools_and_turns_has_each_named():
    tools = [{"type": "function", "function": {"name": "f"}}]
    messages = [user("Q"), CALLING, {"role": "tool", "content": "Q"}, assistant("A")]
    (chat,) = records.listed([{"messages": messages, "tools": tools}]).chats
    simple = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    expected = {"the field tools", "the assistant's tool_calls", "the tool's content"}
    assert chats.Template(simple).unread(chat) == expected
    assert chats.Template().unread(chat) == set()
    assert chats.Template(simple, for_tools=chats.PLAIN).unread(chat) == set()


@pytest.mark.parametrize("suffix", ["json", "parquet", "csv"])
def test_a_pair_keeps_its_spaces_or_is_not_joined(tmp_path, suffix):
    frame = pd.DataFrame({"prompt": ["Q\n"], "completion": [" A"]})
    path = tmp_path / f"a.{suffix}"
    options = {"orient": "records"} if suffix == "json" else {"index": False}
    getattr(frame, f"to_{suffix}")(path, **options)
    corpus = records.read_text_column(path)
    assert corpus.are_joined == (suffix != "csv")
    assert suffix == "csv" or corpus.chats[0].messages == (user("Q\n"), assistant(" A"))
