"""Puts a conversation through the model's chat template, and finds the replies in the result."""

import datetime
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import sandbox

from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError

Messages = Sequence[Mapping[str, Any]]

_STAND_IN = "\ue000"  # a character for private use
_GENERATION_TAGS = {"generation": "if true", "endgeneration": "endif"}  # transformers' own, which print nothing


class ChatTemplate:
    """The template runs in Jinja's sandbox, where it can reach nothing but the messages."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = set(tokenizer.inner.get_added_tokens_decoder())
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        plain = re.sub(r"(\{%[-+]?\s*)((?:end)?generation)\b", lambda tag: tag[1] + _GENERATION_TAGS[tag[2]], source)
        try:
            self._template = environment.from_string(plain)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template, line {error.lineno}: {error.message}; set data.chat_template to a correct one"
            ) from None

    def render(self, messages: Messages, *, tools: Any = None, open_reply: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=open_reply, **self._tokenizer.special
            )
        except Exception as error:  # a template's expressions can raise anything
            raise ConfigError(f"the chat template fails on these messages: {error}") from None

    def encode(self, messages: Messages, tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The conversation's ids, and which belong to a reply or are the special token that closes one."""
        text = self.render(messages, tools=tools)
        encoding = self._tokenizer.inner.encode(text, add_special_tokens=False)
        ids, (starts, stops) = np.array(encoding.ids, np.uint32), np.reshape(encoding.offsets, (-1, 2)).T
        counted = np.zeros(len(ids), bool)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                start, stop = self._find_reply(text, messages, index, tools)
                if start == stop and (message.get("tool_calls") or (message.get("content") or "").strip()):
                    raise ConfigError(
                        f"the chat template leaves out the text or tool calls of message {index + 1}; set "
                        "data.chat_template to a Jinja file that writes them"
                    )
                closing = (t for t in np.flatnonzero(stops > stop) if ids[t] in self._added)
                if (token := next(closing, None)) is not None and not text[stop : starts[token]].strip():
                    stop = stops[token]
                counted |= ((stops > start) | (starts >= start)) & (starts < stop)
        return ids, counted

    def _find_reply(self, text: str, messages: Messages, index: int, tools: Any) -> tuple[int, int]:
        """It is what changes when a stand-in takes its place, which holds for templates that rewrite earlier turns."""
        swapped = [*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]]
        other = self.render(swapped, tools=tools)
        start = _shared(text, other)
        return start, len(text) - _shared(text[start:][::-1], other[start:][::-1])


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
