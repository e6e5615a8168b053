"""Chats: how records spell them, and how a model's template turns them into one text."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from entangle.errors import UsageError

if TYPE_CHECKING:
    import jinja2

ASSISTANT = "assistant"
_ROLES = {"human": "user", "gpt": ASSISTANT, "bot": ASSISTANT, "model": ASSISTANT}
#: For a model that has no template.
PLAIN = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ '\\n' }}{% endfor %}"
)
#: What a template gets as the date. It is fixed, or the same chats would change from day to day.
TODAY = datetime.datetime(2024, 7, 26)
#: Two noncharacters, which mark an answer while the template is rendered.
_OPEN = "\ufdd0"
_CLOSE = "\ufdd1"


class Message(NamedTuple):
    """One turn of a chat."""

    role: str
    content: str


Chat = tuple[Message, ...]


def pair(prompt: str, answer: str) -> Chat:
    """Returns the chat of one prompt and its answer."""
    return Message("user", prompt.strip()), Message(ASSISTANT, answer.strip())


def from_messages(messages: Sequence[object]) -> Chat:
    """Reads a list of `{"role", "content"}`, or of `{"from", "value"}` as ShareGPT has them."""
    example = 'Write a list such as [{"role": "user", "content": "..."}, ...].'
    chat = []
    for message in messages:
        if not isinstance(message, Mapping):
            raise UsageError(
                f"The record holds a list that is no chat, {str(messages)[:60]}. {example}"
            )
        role = message.get("role", message.get("from"))
        if not isinstance(role, str) or not message.keys() & {"content", "value", "tool_calls"}:
            raise UsageError(f"A message is {str(message)[:60]!r}. {example}")
        if message.get("tool_calls"):
            raise UsageError("A message has tool_calls. Write each call as text in its content.")
        role = role.strip().lower()
        content = _text_of(message.get("content", message.get("value")))
        chat.append(Message(_ROLES.get(role, role), content.strip()))
    return tuple(chat)


def answers_in(chat: Chat) -> str:
    """Joins what the assistant says."""
    return "\n".join(content for role, content in chat if role == ASSISTANT)


def _text_of(content: object) -> str:
    if not isinstance(content, list | Mapping):
        return "" if content is None else str(content)
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise UsageError("A message holds something other than text, such as an image. Remove it.")
    return "".join(part["text"] for part in parts)


@dataclasses.dataclass(frozen=True)
class Template:
    """A chat template of `transformers`. It runs in Jinja's sandbox, where it can only make text.

    Attributes:
        tokens: The special tokens that it may name, such as `eos_token`.
    """

    source: str = PLAIN
    tokens: dict[str, str] = dataclasses.field(default_factory=dict)

    def render(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text that the model reads, and where each answer starts and ends in it."""
        marked = self._text([_marked(message) for message in chat])
        marks = list(re.finditer(f"[{_OPEN}{_CLOSE}]", marked))
        text = self._text(list(chat))
        are_paired = "".join(mark[0] for mark in marks) == (_OPEN + _CLOSE) * (len(marks) // 2)
        if not are_paired or text != re.sub(f"[{_OPEN}{_CLOSE}]", "", marked):
            raise UsageError(
                "The model's chat template rewrites an answer, so it is unclear which tokens are "
                "the answer's. Remove any markup, such as <think>, from the answers."
            )
        places = [mark.start() - before for before, mark in enumerate(marks)]
        return text, list(zip(places[::2], places[1::2], strict=True))

    def _text(self, chat: list[Message]) -> str:
        messages = [message._asdict() for message in chat]
        try:
            return _compiled(self.source).render(
                messages=messages, add_generation_prompt=False, **self.tokens
            )
        except Exception as error:  # A template can fail in any way that Python can.
            raise UsageError(
                f"The model's chat template refuses a chat ({error}). Check its roles and their "
                "order."
            ) from error


def _marked(message: Message) -> Message:
    is_answer = message.role == ASSISTANT and message.content
    return message._replace(content=_OPEN + message.content + _CLOSE) if is_answer else message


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
