"""Formats a conversation with the model's chat template, and finds the assistant's replies in the result."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zerojax.data.template import Template
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError

Messages = Sequence[Mapping[str, Any]]

_PLACEHOLDER = "\ue000"  # a private-use character, which ordinary text does not contain


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added_token_ids = set(tokenizer.inner.get_added_tokens_decoder())
        self._template = Template(source)

    def render(self, messages: Messages, *, tools: Any = None, open_reply: bool = False) -> str:
        special = self._tokenizer.special
        return self._template.render(messages=messages, tools=tools, add_generation_prompt=open_reply, **special)

    def encode(self, messages: Messages, tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the token ids and the loss mask, which covers each reply and the special token that closes it."""
        text = self.render(messages, tools=tools)
        if not text:
            raise ConfigError("the chat template writes nothing; set data.chat_template to a Jinja file that does")
        encoding = self._tokenizer.inner.encode(text, add_special_tokens=False)
        ids, (starts, stops) = np.array(encoding.ids, np.uint32), np.reshape(encoding.offsets, (-1, 2)).T
        loss_mask = np.zeros(len(ids), bool)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                start, stop = self._find_reply(text, messages, index, tools)
                if start == stop and (message.get("tool_calls") or (message.get("content") or "").strip()):
                    raise ConfigError(
                        f"the chat template leaves out the text or tool calls of message {index + 1}; set "
                        "data.chat_template to a Jinja file that writes them"
                    )
                closing = (t for t in np.flatnonzero(stops > stop) if ids[t] in self._added_token_ids)
                if (token := next(closing, None)) is not None and not text[stop : starts[token]].strip():
                    stop = stops[token]
                loss_mask |= ((stops > start) | (starts >= start)) & (starts < stop)
        return ids, loss_mask

    def _find_reply(self, text: str, messages: Messages, index: int, tools: Any) -> tuple[int, int]:
        """Returns the start and stop in `text` of the reply `messages[index]`.

        The reply is the text that changes when a placeholder replaces it. Unlike rendering a prefix of the
        conversation, this also works for templates that rewrite earlier turns.
        """
        swapped = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]]
        other = self.render(swapped, tools=tools)
        start = _common_prefix_length(text, other)
        return start, len(text) - _common_prefix_length(text[start:][::-1], other[start:][::-1])


def _common_prefix_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
