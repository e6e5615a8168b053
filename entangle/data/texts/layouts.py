"""Which fields of a record hold its text or its chat, in the layouts of TRL and LLaMA-Factory."""

import collections
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from entangle.data.tables import json_records
from entangle.data.texts import chats
from entangle.data.texts.chats import ASSISTANT, Chat
from entangle.data.texts.reader import Texts, unread_parts, whole_characters
from entangle.errors import UsageError, unknown
from entangle.messages import errors_naming
from entangle.types import Json, PyTree

#: The fields that hold a list of messages.
_CHATS = ("messages", "conversations", "conversation")
#: The fields that hold a prompt and its answer.
_PAIRS = (
    *(("prompt", answer) for answer in ("completion", "response", "answer")),
    *(("instruction", answer) for answer in ("output", "response")),
    ("question", "answer"),
    ("input", "output"),
)
USUAL = ("text", *_CHATS, *(name for pair in _PAIRS for name in pair), "chosen")
#: The two answers of a preference pair, and the fields that may hold its prompt.
_PREFERENCE = frozenset({"chosen", "rejected"})
_BEFORE_A_PREFERENCE = ("prompt", "instruction", "question", *_CHATS)
#: What a prompt is about, as in the data sets Alpaca and Dolly.
_DETAILS = ("input", "context")
#: What a template takes beside the messages.
_OPTIONS = ("tools", "documents", "chat_template_kwargs")
#: The further fields that become part of a chat.
IN_A_CHAT = ("system", "history", *_DETAILS, *_OPTIONS)
_MEDIA = ("image", "images", "videos", "audios")
_ROLES = {"human": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "function_call"), ASSISTANT)
#: A field with so many words is taken for text, and not for a name or a tag.
_PROSE = 4
_CHAT_AS_JSON = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_EXAMPLE = 'Write a list such as [{"role": "user", "content": "..."}, ...].'

Record = Mapping[str, object]


class Fields(NamedTuple):
    """The field with the text, the chat or the answer, and the one with the prompt, if any.

    Attributes:
        is_guess: Whether they were found by their usual names, so that others may matter too.
    """

    text: str
    prompt: str | None = None
    is_guess: bool = False

    @classmethod
    def among(cls, names: Collection[str], text: str | None, prompt: str | None) -> "Fields":
        """Completes what the user named, from the usual names."""
        present = {name.strip().lower() for name in names}
        if prompt is not None:
            usual_answers = (*(answer for _, answer in _PAIRS), "chosen")
            answers = (answer for answer in usual_answers if answer in present - {prompt.lower()})
            return cls(text or next(answers, "text"), prompt)
        if present >= _PREFERENCE and (text in _PREFERENCE or not (text or "text" in present)):
            asked = next((name for name in _BEFORE_A_PREFERENCE if name in present), None)
            return cls(text or "chosen", asked)
        if text is not None or "text" in present:
            return cls(text or "text", is_guess=text is None)
        usual = [cls(name, None, True) for name in _CHATS if name in present]
        usual += [cls(said, asked, True) for asked, said in _PAIRS if present >= {asked, said}]
        if usual:
            return usual[0]
        _refuse_by_name(present)
        return cls("text")

    def gather(
        self, records: Mapping[int, Record], unit: str, labels: Collection[object] = ()
    ) -> Texts:
        """Reads records by their place in the source, which is counted in lines or rows.

        `labels` are the fields that only name a record or its person.
        """
        corpus = Texts(rows=list(records), column=self.text, prompt=self.prompt)
        read: list[str | Chat] = []
        unread = collections.Counter[str]()
        for row, record in records.items():
            with errors_naming(f"On {unit} {row}"):
                read.append(self._read(record))
            unread.update(self._unread(record, read[-1], labels))
        if any(isinstance(item, Chat) for item in read):
            for row, item in zip(records, read, strict=True):
                if item and isinstance(item, str):
                    raise UsageError(
                        f"The records mix chats with plain texts, as on {unit} {row}. Keep one "
                        "kind."
                    )
            corpus.chats = [item if isinstance(item, Chat) else Chat() for item in read]
            corpus.are_joined = all(map(self._is_joined, records.values(), corpus.chats))
        corpus.texts = [item if isinstance(item, str) else item.answers for item in read]
        corpus.notices = unread_parts(unread, "If training did not use that, remove it.")
        return corpus

    def _read(self, record: Record) -> str | Chat:
        given = _parsed(value_of(record, self.text))
        further = {name.lower(): value for name, value in record.items() if value}
        is_number = isinstance(given, json_records.Number)
        if self.prompt is None and isinstance(given, str | None) and not is_number:
            return given or ""
        if self.prompt is not None and is_chat([given]):
            given = [given]
        is_list = isinstance(given, list | tuple)
        if isinstance(given, dict) or (self.prompt is None and not is_list):
            kind = type(given).__name__.lower()
            raise UsageError(
                f"{self.text!r} holds a {kind}. Set data.text to a field that holds text."
            )
        _refuse_other_training(record)
        for name in self.text, self.prompt:
            further.pop(str(name).lower(), None)
        asked = [] if self.prompt is None else _parsed(value_of(record, self.prompt))
        said = _messages(given if is_list else [{"role": ASSISTANT, "content": given}])
        before: list[Json] = []
        parts: list[str] = []
        if self.text in _PREFERENCE and said and said[0]["role"] != ASSISTANT:
            before = _shared_turns(*(_messages(_parsed(value_of(record, n))) for n in _PREFERENCE))
            said = said[len(before) :]
        elif isinstance(asked, list | tuple):
            before = _messages(asked)
        else:
            parts = [str(p) for p in (asked, *map(further.get, _DETAILS)) if p is not None]
            said = _messages([{"role": "user", "content": "\n".join(parts)}]) + said
        system = []
        if "system" in further and all(message["role"] != "system" for message in before + said):
            system = _messages([{"role": "system", "content": further["system"]}])
        turns = [(each["role"], each.get("content", "").strip()) for each in system + before + said]
        if parts:
            turns[len(system)] = "user", whole_characters("\n\n".join(parts).strip())
        messages = *system, *_history(further.get("history")), *before, *said
        prompt = len(messages) - len(said) if before else 0
        of_llama_factory = bool({self.text, self.prompt} & {"conversations", "instruction"})
        return Chat(messages, _options(further, of_llama_factory), prompt, tuple(turns))

    def _is_joined(self, record: Record, chat: Chat) -> bool:
        """Whether it is one of TRL's standard records, which get no chat template."""
        if self.prompt != "prompt" or self.text not in ("completion", *_PREFERENCE):
            return False
        values = (_parsed(value_of(record, name)) for name in (self.prompt, self.text))
        are_strings = all(isinstance(value, str | None) for value in values)
        return are_strings and len(chat.messages) == 2 and not chat.options

    def _unread(self, record: Record, read: str | Chat, labels: Collection[object]) -> list[str]:
        """Names the other fields whose text is no part of what was read."""
        if self.text in _PREFERENCE:
            return [f"the field {name}" for name in (_PREFERENCE - {self.text}) & record.keys()]
        if not self.is_guess:
            return []
        own = {self.text, self.prompt, "history", *_OPTIONS}
        if isinstance(read, Chat):
            read = "\n".join(str(value) for _, value in chats.contents(read.messages))
        else:
            own = {self.text}

        def is_missing(value: object) -> bool:
            texts = (str(text).strip() for _, text in chats.contents(value))
            return any(len(text.split()) >= _PROSE and text not in read for text in texts)

        others = (name for name in record if name.strip().lower() not in own and name not in labels)
        return [f"the field {name}" for name in others if is_missing(record[name])]


def value_of(record: Record, name: str) -> object:
    """Returns a field's value, whatever the case of its name."""
    matches = [name] if name in record else [key for key in record if key.lower() == name.lower()]
    if len(matches) != 1:
        raise unknown("field", name, record)
    return record[matches[0]]


def is_chat(item: object) -> bool:
    """Whether a value is a list of messages."""
    return isinstance(item, list | tuple) and all(
        isinstance(message, dict) and message.keys() & {"role", "from"} for message in item
    )


def _refuse_by_name(present: Collection[str]) -> None:
    if "completions" in present:
        raise UsageError(
            "These records are for stepwise supervision, which trains a reward model. Entangle "
            "audits only models that predict the text. If yours did, join each record's steps into "
            "a field named completion."
        )
    if "input_ids" in present:
        raise UsageError("These records are already tokenized. Give their texts or their chats.")
    if "prompt" in present:
        raise UsageError(
            "These records are prompt-only, so the model trained on answers that they do not hold. "
            "Add those as a field named completion, or name their field as data.text, with "
            "data.prompt=prompt."
        )


def _refuse_other_training(record: Record) -> None:
    for name in filter(record.get, _MEDIA):
        raise UsageError(
            f"The record is multimodal, with the field {name!r}, and Entangle reads only text. If "
            "the model never saw that field, remove it."
        )
    for name in "label", "kto_tag":
        if str(record.get(name)).lower() == "false":
            raise UsageError(
                f"Its {name} is false, as in unpaired preference data (KTO). Training makes such "
                "an answer less likely, which the attacks would take for a non-member. Keep only "
                f"the records whose {name} is true, or if it means something else, remove it."
            )


def _parsed(value: object) -> object:
    """A table's cell holds a list of messages as JSON."""
    if not (isinstance(value, str) and _CHAT_AS_JSON.match(value)):
        return value
    with errors_naming("The chat"):
        return json_records.parse(value, "Save the chats as .jsonl.")


def _structured(value: object, name: str) -> PyTree:
    """Reads a value that may be spelled as JSON."""
    if isinstance(value, str):
        with errors_naming(name):
            value = json_records.parse(value, "Write it as JSON.")
    return _plain(value)


def _plain(value: object) -> PyTree:
    """Keeps only what JSON can hold, since a template could call any other object's methods."""
    if isinstance(value, Mapping):
        return {whole_characters(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, json_records.Number):
        return json.loads(value)
    return value if type(value) in (bool, int, float, type(None)) else whole_characters(str(value))


def _messages(given: object) -> list[Json]:
    """Reads a list of `{"role", "content"}`, or of `{"from", "value"}` as ShareGPT has them."""
    if not (isinstance(given, list | tuple) and all(isinstance(m, Mapping) for m in given)):
        raise UsageError(f"The record holds a list that is no chat, {str(given)[:60]}. {_EXAMPLE}")
    return list(map(_message, given))


def _message(given: Record) -> Json:
    role = given.get("role", given.get("from"))
    if not isinstance(role, str) or not given.keys() & {"content", "value", "tool_calls"}:
        raise UsageError(f"A message is {str(given)[:60]!r}. {_EXAMPLE}")
    role = role.strip().lower()
    content = given.get("content", given.get("value"))
    own = {key: value for key, value in given.items() if key not in ("from", "value")}
    own["role"] = _ROLES.get(role, role)
    own["content"] = None if content is None and given.get("tool_calls") else _text_of(content)
    if role == "function_call":
        calls = _structured(content, "A function_call")
        own |= {"content": "", "tool_calls": _functions(calls)}
    return _plain({key: value for key, value in own.items() if value is not None})


def _text_of(content: object) -> str:
    if not isinstance(content, list | Mapping):
        return "" if content is None else str(content)
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise UsageError(
            "A message is multimodal: it holds something other than text, such as an image. "
            "Entangle reads only text."
        )
    return "".join(part["text"] for part in parts)


def _functions(given: PyTree) -> list[PyTree]:
    """Spells LLaMA-Factory's tools or calls as templates take them."""
    return [
        item
        if isinstance(item, dict) and "type" in item
        else {"type": "function", "function": item}
        for item in (given if isinstance(given, list) else [given])
    ]


def _history(given: object) -> list[Json]:
    rounds = _structured(given or [], "The history")
    if not (isinstance(rounds, list) and all(isinstance(r, list) and len(r) == 2 for r in rounds)):
        raise UsageError('The history is no list of pairs. Write [["prompt", "answer"], ...].')
    return [message for texts in rounds for message in chats.pair(*map(_text_of, texts)).messages]


def _options(further: Record, of_llama_factory: bool) -> Json:
    """Returns a template's further arguments."""
    options = {name: _structured(further[name], name) for name in _OPTIONS if name in further}
    if options.get("tools") and of_llama_factory:
        options["tools"] = _functions(options["tools"])
    arguments = options.pop("chat_template_kwargs", {})
    if not isinstance(arguments, dict) or "messages" in arguments:
        raise UsageError(
            'Write chat_template_kwargs as an object, such as {"enable_thinking": true}.'
        )
    return {name: value for name, value in options.items() if value} | arguments


def _shared_turns(first: Sequence[Json], second: Sequence[Json]) -> list[Json]:
    """Returns the prompt that a preference pair repeats in both of its answers."""
    pairs = zip(first[:-1], second[:-1], strict=False)
    differences = (index for index, (one, other) in enumerate(pairs) if one != other)
    return list(first[: next(differences, min(len(first), len(second)) - 1)])
