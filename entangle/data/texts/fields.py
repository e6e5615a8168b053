"""Finds the text or the chat in records that have named fields."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from entangle.data.texts import chats
from entangle.data.texts.chats import Chat
from entangle.data.texts.reader import Texts
from entangle.errors import UsageError, unknown

#: The fields that hold a list of messages.
CHATS = ("messages", "conversations", "conversation")
#: The fields that hold a prompt and its answer.
PAIRS = (
    *(("prompt", answer) for answer in ("completion", "response", "answer")),
    *(("instruction", answer) for answer in ("output", "response")),
    ("question", "answer"),
    ("input", "output"),
)
#: What a prompt is about, as in the data sets Alpaca and Dolly, and a chat's system prompt.
_DETAILS, _SYSTEM = ("input", "context"), "system"
USUAL = ("text", *CHATS, *(name for pair in PAIRS for name in pair))
_CHAT_AS_JSON = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")

Record = Mapping[str, Any]


class Fields(NamedTuple):
    """The field with the text, the chat or the answer, and the one with the prompt, if any."""

    text: str
    prompt: str | None = None

    @classmethod
    def among(cls, names: Collection[str], text: str | None, prompt: str | None) -> "Fields":
        """Completes what the user named, from the usual names."""
        present = {name.strip().lower() for name in names}
        if prompt is not None:
            answers = (answer for _, answer in PAIRS if answer in present - {prompt.lower()})
            return cls(text or next(answers, "text"), prompt)
        if text is not None or "text" in present:
            return cls(text or "text")
        usual = [cls(name) for name in CHATS if name in present]
        usual += [cls(answer, asked) for asked, answer in PAIRS if present >= {asked, answer}]
        return usual[0] if usual else cls("text")

    def further(self, names: Collection[str]) -> list[str]:
        """Lists the other fields that can be part of a chat."""
        own = {self.text.lower(), (self.prompt or "").lower()}
        return [name for name in names if name.lower() in {*_DETAILS, _SYSTEM} - own]

    def gather(self, records: Mapping[int, Record], unit: str) -> Texts:
        """Reads records by their place in the source, which is counted in lines or rows."""
        found = Texts(rows=list(records), column=self.text, prompt=self.prompt)
        read: list[str | Chat] = []
        for row, record in records.items():
            try:
                read.append(self._read(record))
            except UsageError as error:
                raise UsageError(f"On {unit} {row}: {error}") from error
        if any(isinstance(each, tuple) for each in read):
            for row in (r for r, e in zip(records, read, strict=True) if e and isinstance(e, str)):
                raise UsageError(
                    f"The records mix chats with plain texts, as on {unit} {row}. Keep one kind."
                )
            found.chats = [each if isinstance(each, tuple) else () for each in read]
        found.texts = [each if isinstance(each, str) else chats.answers_in(each) for each in read]
        return found

    def _read(self, record: Record) -> str | Chat:
        given = _parsed(value_of(record, self.text))
        is_list = isinstance(given, list | tuple)
        if self.prompt is None and isinstance(given, str | None):
            return given or ""
        if isinstance(given, dict) or (self.prompt is None and not is_list):
            raise UsageError(
                f"{self.text!r} holds a {type(given).__name__}. Set data.text to a field that "
                "holds text."
            )
        further = {name.lower(): record[name] for name in self.further(record) if record[name]}
        asked = [] if self.prompt is None else _parsed(value_of(record, self.prompt))
        if not isinstance(asked, list):
            parts = asked, *map(further.get, _DETAILS)
            content = "\n\n".join(str(part) for part in parts if part is not None)
            asked = [{"role": "user", "content": content}]
        answers = given if is_list else [{"role": chats.ASSISTANT, "content": given}]
        chat = chats.from_messages([*asked, *answers])
        if _SYSTEM in further and all(message.role != _SYSTEM for message in chat):
            return chats.Message(_SYSTEM, str(further[_SYSTEM]).strip()), *chat
        return chat


def value_of(record: Record, name: str) -> Any:
    """Returns a field's value, whatever the case of its name."""
    matches = [name] if name in record else [key for key in record if key.lower() == name.lower()]
    if len(matches) != 1:
        raise unknown("field", name, record)
    return record[matches[0]]


def _parsed(value: Any) -> Any:
    """A table's cell holds a list of messages as JSON."""
    if not (isinstance(value, str) and _CHAT_AS_JSON.match(value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UsageError("The chat is not valid JSON. Save the chats as .jsonl.") from error
