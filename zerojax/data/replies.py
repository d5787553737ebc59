"""Finds the assistant's replies in the text of a conversation, by comparing it with the texts of similar ones.

A template may rewrite earlier turns, so the text of a conversation's beginning need not be the beginning of its text.
"""

import functools
import os
import re
from collections.abc import Callable

from zerojax.data.conversations import Conversation
from zerojax.data.marks import MARK, mark_message, mark_names

Range = tuple[int, int]
Render = Callable[..., str | None]  # takes a conversation and `open_reply`, and gives None if the template refuses it

_WORD_OR_TAG = re.compile(r"(?s)<[^<>]*>|\w+|.")


class Reply:
    """The reply `conversation.messages[index]` in `text`, which is what `render` gives for the conversation.

    Attributes:
        core: the range from the first to the last of the message's own text, or None if the template leaves it out.
    """

    def __init__(self, render: Render, conversation: Conversation, index: int, text: str) -> None:
        self._render, self._conversation, self._index, self._text = render, conversation, index, text
        self.core = _locate(render, conversation, index, text)

    def start(self) -> int:
        """Where the model starts to write, which is at the end of the template's generation prompt."""
        assert self.core
        text, first, earlier = self._text, self.core[0], self._conversation.before(self._index)
        prompt, closed = self._render(earlier, open_reply=True), self._render(earlier)
        if prompt and closed is not None and prompt != closed:
            if text.startswith(prompt):
                return len(prompt)
            previous = _locate(self._render, self._conversation, self._index - 1, text) if self._index else None
            # The prompt may end with more than the reply has, such as an opening <think> that is left out later.
            header = _WORD_OR_TAG.findall(prompt[_common_start(prompt, closed) :])
            while (wanted := "".join(header)).strip():
                if (found := text.rfind(wanted, previous[1] if previous else 0, first + len(wanted) - 1)) >= 0:
                    return found + len(wanted)
                header.pop()
        start = first - _common_end(self._wrapping[0], text[:first])
        return len(prompt) if prompt and text.startswith(prompt) and text[len(prompt) : start].isspace() else start

    def stop(self) -> int:
        """Where the reply's text and calls end, before what closes any turn."""
        assert self.core
        has_calls = self._conversation.messages[self._index].get("tool_calls")
        return self.core[1] + (_common_start(self._wrapping[1], self._text[self.core[1] :]) if has_calls else 0)

    def turn_stop(self) -> int:
        """Where the text ends that would follow the reply even if it were the last message."""
        assert self.core
        return self.core[1] + _common_start(self._wrapping[2], self._text[self.core[1] :])

    @functools.cached_property
    def _wrapping(self) -> tuple[str, str, str]:
        """What the template puts before and after the core that it does not put around plain text, and all after it.

        The later messages are left out if possible, since they may depend on this one, as a tool's result does.
        """
        for conversation in (self._conversation.before(self._index + 1), self._conversation):
            text = self._render(conversation)
            core = _locate(self._render, conversation, self._index, text) if text else None
            plain = self._render(conversation.with_message(self._index, {"role": "assistant", "content": MARK}))
            if text and core and plain:
                start, stop = _difference(text, plain)
                is_last = len(conversation.messages) == self._index + 1
                return text[start : core[0]], text[core[1] : stop], text[core[1] :] if is_last else ""
        return "", "", ""


def _locate(render: Render, conversation: Conversation, index: int, text: str) -> Range | None:
    """Returns the range of `text` that changes when marks are put into one message."""
    message = conversation.messages[index]
    marked, content = mark_message(message, lambda _: MARK), message.get("content")
    has_calls = message.get("tool_calls")
    if isinstance(content, str) and (content.strip() or not has_calls):
        marked["content"] += MARK  # which takes in the tags and white space at its end
    elif not content and not has_calls:
        marked["content"] = MARK
    # A call's name comes second, since a template may repeat it in the tool's result.
    for candidate in (marked, mark_names(message, lambda _: MARK)):
        other = render(conversation.with_message(index, candidate))
        if other is not None and other != text:
            return _difference(text, other)
    return None


def _difference(text: str, other: str) -> Range:
    start = _common_start(text, other)
    return start, len(text) - _common_end(text[start:], other[start:])


def _common_start(one: str, other: str) -> int:
    """The length of the common prefix. Whole blocks are compared first, which is far faster than by character."""
    size, block = 0, 256
    while len(piece := one[size : size + block]) == block and piece == other[size : size + block]:
        size += block
    return size + len(os.path.commonprefix([piece, other[size : size + block]]))  # noqa: RUF071


def _common_end(one: str, other: str) -> int:
    return _common_start(one[::-1], other[::-1])
