"""Chats, and how a model's template turns each into one text."""

import contextlib
import dataclasses
import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from entangle.errors import UsageError
from entangle.types import Json, PyTree

if TYPE_CHECKING:
    import jinja2

ASSISTANT = "assistant"
#: For a model that has no template.
PLAIN = (
    "{% if tools %}tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.reasoning_content %}{{ message.reasoning_content }} {% endif %}"
    "{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
#: How TRL joins a prompt and a completion that are plain strings.
JOINED = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    "{% if eos_token and not messages[-1].content.endswith(eos_token) %}{{ eos_token }}{% endif %}"
)
#: What a template gets as the date. It is fixed, or the same chats would change from day to day.
TODAY = datetime.datetime(2024, 7, 26)
#: A noncharacter, which takes the place of an answer to show where that is.
_BLANK = "\ufdd0"
#: The names under which `transformers` finds a message's reasoning.
_REASONING = "reasoning_content", "thinking", "reasoning"
#: These keys only tie a chat together, and most templates leave them out.
_STRUCTURE = frozenset({"role", "type", "id", "tool_call_id", "index", "weight"})
#: With a value's number added, this shows whether the value is in a text.
_STAMP = 739_104_000_000

#: The keys and indices that lead to a value.
Place = tuple[str | int, ...]


class Chat(NamedTuple):
    """A whole record, as `apply_chat_template` takes it.

    Attributes:
        options: The template's further arguments, such as `tools`.
        asked: How many of the messages are a prompt, if the record sets that apart.
        turns: Each role with its trimmed text, which is all that is read unless `data.verbatim`.
    """

    messages: tuple[Json, ...] = ()
    options: Json = {}  # noqa: RUF012, as it is never changed.
    asked: int = 0
    turns: tuple[tuple[str, str], ...] = ()

    @property
    def answers(self) -> str:
        """All that the assistant says, thinks and calls."""
        said = (message for message in self.messages if message["role"] == ASSISTANT)
        return "\n".join(str(value) for _, value in contents(list(said)))

    def trimmed(self) -> "Chat":
        """Returns the chat of its `turns` alone."""
        return Chat(tuple({"role": role, "content": content} for role, content in self.turns))

    def with_message(self, index: int, message: Json) -> "Chat":
        """Returns the chat with one message replaced."""
        return self._replace(
            messages=(*self.messages[:index], message, *self.messages[index + 1 :])
        )


def pair(prompt: str, answer: str) -> Chat:
    """Returns the chat of one prompt and its answer."""
    return Chat(turns=(("user", prompt), (ASSISTANT, answer))).trimmed()


def contents(value: PyTree, place: Place = ()) -> Iterator[tuple[Place, str | float]]:
    """Yields each text and number that is part of what a record says."""
    if isinstance(value, dict):
        for key in value:
            if not _is_structure(value, key, place):
                yield from contents(value[key], (*place, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from contents(item, (*place, index))
    elif not isinstance(value, bool | None) and str(value).strip():
        yield place, value


def _is_structure(holder: Json, key: str, place: Place) -> bool:
    repeats_the_call = key == "name" and holder.get("role") == "tool"
    return "arguments" not in place and (key in _STRUCTURE or repeats_the_call)


def _changed(value: PyTree, changes: dict[Place, str | float], place: Place = ()) -> PyTree:
    if isinstance(value, dict):
        return {key: _changed(item, changes, (*place, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_changed(item, changes, (*place, index)) for index, item in enumerate(value)]
    return changes.get(place, value)


@dataclasses.dataclass(frozen=True)
class Template:
    """A chat template of `transformers`. It runs in Jinja's sandbox, where it can only make text.

    Attributes:
        tokens: The special tokens that it may name, such as `eos_token`.
        for_tools: Takes the place of `source` for a chat with tools, if the model has two.
    """

    source: str = PLAIN
    tokens: dict[str, str] = dataclasses.field(default_factory=dict)
    for_tools: str | None = None

    def text(self, chat: Chat) -> str:
        """Returns the text that the model reads."""
        source = (chat.options.get("tools") and self.for_tools) or self.source
        given: Json = {"tools": None, "documents": None, "add_generation_prompt": False}
        given |= self.tokens | chat.options
        try:
            return _compiled(source).render(given, messages=list(map(_aliased, chat.messages)))
        except Exception as error:  # A template can fail in any way that Python can.
            raise UsageError(
                f"The model's chat template refuses a chat ({error}). Check its roles and their "
                "order, and that the template takes any tool calls. If training used another "
                "template, save it as chat_template.jinja beside the tokenizer."
            ) from error

    def render(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text that the model reads, and where each answer starts and ends in it."""
        text = self.text(chat)
        if chat.asked:  # As in TRL, all that follows the prompt counts.
            options = chat.options | {"add_generation_prompt": True}
            prompt = self.text(Chat(chat.messages[: chat.asked], options))
            return text, [(_shared(prompt, text), len(text))]
        spans = []
        for index, message in enumerate(chat.messages):
            if message["role"] == ASSISTANT and any(contents(message)):
                other = self._without_answer(chat, index)
                start = _shared(text, other)
                end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
                spans += [(start, end)] if start < end else []
        return text, spans

    def unread(self, chat: Chat) -> set[str]:
        """Names the parts of a chat that are not in its text, or not whole."""
        whole = {"messages": chat.messages, **chat.options}
        values = dict(contents(whole))

        def text_with(changes: dict[Place, str | float]) -> str:
            options = _changed(whole, changes)
            with contextlib.suppress(UsageError):
                return self.text(Chat(options.pop("messages"), options))
            return ""

        stamps = {place: _STAMP + number for number, place in enumerate(values)}
        stamped: dict[Place, str | float] = {
            place: f"{value}{stamps[place]}" if isinstance(value, str) else stamps[place]
            for place, value in values.items()
        }
        text = self.text(chat)
        # One rendering clears nearly all values, and only the others need one of their own.
        with_stamps = text_with(stamped)
        names = set()
        for place, value in values.items():
            name = _name_of(place, chat)
            if name in names:
                continue
            if str(stamps[place]) not in with_stamps and text_with({place: stamped[place]}) == text:
                names.add(name)
            elif place[2:] == ("content",) and not _is_within(str(value), text):
                names.add(f"a part of {name}")
        return names

    def opening(self, first_token: Callable[[str], int]) -> int | None:
        """Returns the token with which every chat begins, if there is one."""
        usual = pair("Key?", "Key")
        tool = {"name": "key", "description": "", "parameters": {"properties": {}}}
        kinds = (
            pair("1", "2"),
            Chat(({"role": "system", "content": "3"}, *usual.messages)),
            Chat(usual.messages, {"tools": [{"type": "function", "function": tool}]}),
        )
        tokens = {first_token(self.text(usual))}
        for chat in kinds:
            with contextlib.suppress(UsageError):
                tokens.add(first_token(self.text(chat)))
        return tokens.pop() if len(tokens) == 1 else None

    def _without_answer(self, chat: Chat, index: int) -> str:
        with contextlib.suppress(UsageError):
            return self.text(chat.with_message(index, {"role": ASSISTANT, "content": _BLANK}))
        # Some templates take a tool's result only after its call.
        message = chat.messages[index]
        blanks: dict[Place, str | float] = {place: _BLANK for place, _ in contents(message)}
        return self.text(chat.with_message(index, _changed(message, blanks)))


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071, as these are no paths.


def _aliased(message: Json) -> Json:
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    if reasoning is None:
        return message
    return {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _name_of(place: Place, chat: Chat) -> str:
    if place[0] != "messages":
        return f"the field {place[0]}"
    return f"the {chat.messages[int(place[1])]['role']}'s {place[2]}"


def _is_within(content: str, text: str) -> bool:
    """Whether a text has each line of a message. A template may rewrite tags such as <think>."""
    lines = (line.strip() for line in re.split(r"</?\w+>|\n", content))
    return all(line in text or json.dumps(line, ensure_ascii=False)[1:-1] in text for line in lines)


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> "jinja2.Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # `transformers` has a tag of its own for marking answers. These blocks trim spaces as it does.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    return environment.from_string(
        source, {"raise_exception": raise_exception, "strftime_now": TODAY.strftime}
    )
