"""Formats a conversation with the model's chat template, and marks the tokens that the model has to generate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zerojax.data.conversations import Conversation, Note
from zerojax.data.marks import LeftOut, left_out
from zerojax.data.replies import Range, Reply
from zerojax.data.spellings import count_garbled, count_nulls, spellings
from zerojax.data.template import Template, TemplateTimeout
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError, format_list

_Counted = tuple[int, int, frozenset[int]]  # a range of text in the loss, and the tokens that may end a turn there


class ChatTemplate:
    """`tool_source` is the template for conversations with tools, if the tokenizer has a separate one."""

    def __init__(self, source: str, tokenizer: Tokenizer, tool_source: str | None = None) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.inner.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self._special_ids = frozenset(token for token in added if added[token].special)
        self._template = Template(source)
        self._tool_template = Template(tool_source) if tool_source else self._template

    def render(self, messages: Sequence[Mapping[str, Any]], *, tools: Any = None, open_reply: bool = False) -> str:
        return self._render(Conversation([dict(message) for message in messages], tools), open_reply)

    def render_prompt(self, conversation: Conversation) -> str:
        """What comes before the replies that count."""
        return self._render(conversation.before(conversation.first_counted), True)

    def encode(self, conversation: Conversation, note: Note) -> tuple[np.ndarray, np.ndarray, frozenset[int]]:
        """Returns the token ids, the loss mask, and the tokens with which the model ends its turn."""
        conversation, text, missing = self._best_spelling(conversation)
        if not text:
            raise ConfigError("the chat template writes nothing; set data.chat_template to a Jinja file that does")
        if (trimmed := self._without_doubled_tokens(conversation, text)) != conversation:
            conversation, text = trimmed, self._render(trimmed)
        if missing.always:
            raise ConfigError(
                f"the chat template leaves out {format_list(dict.fromkeys(missing.always))}; set data.chat_template to "
                "one that writes it, or take it out of the data, as data.ignore_fields does for a field"
            )
        for kind in dict.fromkeys(missing.from_history):
            note(f"the chat template leaves out {kind} once a turn is over, as it does during generation")
        tokens = _Tokens(text, self._tokenizer, self._added_ids)
        ranges, needs_end = list(self._counted_ranges(conversation, text, tokens, note)), False
        if not all(tokens.id_before(stop) in self._special_ids for _, stop, _ in ranges):
            closings, needs_end = self._closing_text(conversation, text, tokens, ranges)
            ranges += closings
        ids, loss_mask, stop_tokens = tokens.ids, np.zeros(len(tokens.ids), bool), set[int]()
        for start, stop, may_stop_at in ranges:
            loss_mask |= ((tokens.stops > start) | (tokens.starts >= start)) & (tokens.starts < stop)
            stop_tokens |= may_stop_at.intersection([tokens.id_before(stop)])
        if needs_end and (eos := self._tokenizer.eos) is not None:
            size = np.searchsorted(tokens.starts, max(stop for _, stop, _ in ranges))  # nothing later is in the loss
            ids, loss_mask = np.append(ids[:size], np.uint32(eos)), np.append(loss_mask[:size], True)
            stop_tokens.add(eos)
        return ids, loss_mask, frozenset(stop_tokens)

    def _closing_text(
        self, conversation: Conversation, text: str, tokens: "_Tokens", ranges: list[_Counted]
    ) -> tuple[list[_Counted], bool]:
        """Finds the text that closes each reply whose counted range does not end with a token for that.

        Returns:
            The ranges of that text, and whether the last counted reply still has no such token.
        """
        closings, needs_end, has_ending = [], False, True
        for index, message in enumerate(conversation.messages):
            if message["role"] != "assistant" or not conversation.counts(index):
                continue
            reply = Reply(self._try_render, conversation, index, text)
            if not reply.core:
                continue
            end, turn_stop = reply.stop(), reply.turn_stop()
            stops = [stop for start, stop, _ in ranges if stop >= reply.core[0] and start < max(turn_stop, end + 1)]
            if not stops:
                continue
            stop = max(stops)
            if not self._is_closed(tokens, end, stop) and turn_stop > stop:
                closings.append((stop, turn_stop, self._special_ids))
                stop = turn_stop
            needs_end, has_ending = not self._is_closed(tokens, end, stop), stop > end
        if needs_end and not has_ending and self._tokenizer.eos is None:
            raise ConfigError(
                f"the chat template writes nothing after a reply, and the tokenizer {self._tokenizer.name} has no end "
                "token, so the model could not learn to stop; set data.chat_template to one that closes each reply"
            )
        return closings, needs_end

    def _is_closed(self, tokens: "_Tokens", end: int, stop: int) -> bool:
        """Whether a token that ends a turn comes before `stop`. One before `end`, in the reply, may be a mere tag."""
        token = tokens.added_token_before(stop)
        return token is not None and (tokens.ids[token] in self._special_ids or bool(tokens.stops[token] > end))

    def _counted_ranges(
        self, conversation: Conversation, text: str, tokens: "_Tokens", note: Note
    ) -> Iterator[_Counted]:
        messages = conversation.messages
        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        tagged = self._template_for(conversation).generated_ranges(text, self._values(conversation, False))
        if len(tagged) == len(messages) > len(indices) and self._are_tagged_alike(conversation, text, tagged):
            note("the template's generation tags enclose every message, so only the assistant's replies are counted")
        elif tagged:
            yield from self._tagged_ranges(conversation, text, tokens, tagged)
            return
        for index in filter(conversation.counts, indices):
            reply = Reply(self._try_render, conversation, index, text)
            if reply.core:
                stop = tokens.through_closing_token(reply.stop(), reply.turn_stop)
                is_closed, has_calls = stop > reply.core[1], bool(messages[index].get("tool_calls"))
                may_stop_at = self._may_stop_at(index == indices[-1], has_calls) if is_closed else frozenset()
                yield reply.start(), stop, may_stop_at

    def _tagged_ranges(
        self, conversation: Conversation, text: str, tokens: "_Tokens", tagged: list[Range]
    ) -> Iterator[_Counted]:
        cores = {
            index: core
            for index, message in enumerate(conversation.messages)
            if message["role"] == "assistant" and (message.get("tool_calls") or not conversation.counts(index))
            if (core := Reply(self._try_render, conversation, index, text).core)
        }
        for start, stop in tagged:
            owners = [index for index, (first, last) in cores.items() if first <= stop and last >= start]
            if all(map(conversation.counts, owners)):
                is_closed = tokens.added_token_before(stop) is not None and not tokens.is_before_eos(stop)
                closed = stop if is_closed else tokens.through_closing_token(stop, lambda: 0)
                following = min((first for first, _ in tagged if first >= stop), default=None)
                ends_calls = bool(owners) and (following is None or following > cores[owners[-1]][1])
                yield start, closed, self._may_stop_at(following is None, ends_calls)

    def _are_tagged_alike(self, conversation: Conversation, text: str, tagged: list[Range]) -> bool:
        cores = (Reply(self._try_render, conversation, index, text).core for index in range(len(tagged)))
        return all(core and start <= core[0] <= stop for core, (start, stop) in zip(cores, tagged, strict=True))

    def _may_stop_at(self, is_last: bool, has_calls: bool) -> frozenset[int]:
        """The tokens that end generation if a reply ends with one.

        Earlier replies do not tell, since gpt-oss closes them with the token that also ends its reasoning. A call may
        end with a mere tag, such as `</tool_call>`, which is an added token but not a special one.
        """
        return self._special_ids if has_calls else self._added_ids if is_last else frozenset()

    def _best_spelling(self, conversation: Conversation) -> tuple[Conversation, str, LeftOut]:
        """Returns the first spelling of which the template writes the most, its text, and what that leaves out."""
        best, fewest, refusals = None, None, []
        for spelling in spellings(conversation):
            try:
                text = self._render(spelling)
            except TemplateTimeout:
                raise
            except ConfigError as error:
                refusals.append(str(error))
                continue
            missing = left_out(spelling, self._try_render)
            faults = (count_garbled(spelling, text), *map(len, missing), count_nulls(spelling, text))
            if fewest is None or faults < fewest:
                best, fewest = (spelling, text, missing), faults
            if not any(faults):
                break
        if best is None:
            raise ConfigError("; spelled another way, ".join(list(dict.fromkeys(refusals))[:2]))
        return best

    def _without_doubled_tokens(self, conversation: Conversation, text: str) -> Conversation:
        """Takes the start and end tokens out of the messages if the template writes its own."""
        bos, eos = (self._tokenizer.special.get(name, "") for name in ("bos_token", "eos_token"))
        for index, message in enumerate(conversation.messages):
            if isinstance(content := message.get("content"), str):
                if bos and not index and content.startswith(bos) and text.startswith(bos) and text.count(bos) > 1:
                    content = content.removeprefix(bos)
                if eos and content.endswith(eos) and 2 * eos in text:
                    content = content.removesuffix(eos)
                if content != message["content"]:
                    conversation = conversation.with_message(index, message | {"content": content})
        return conversation

    def _template_for(self, conversation: Conversation) -> Template:
        return self._template if self._values(conversation, False)["tools"] is None else self._tool_template

    def _values(self, conversation: Conversation, open_reply: bool) -> dict[str, Any]:
        values = {"messages": conversation.messages, "add_generation_prompt": open_reply}
        tools = conversation.tools if conversation.tools is not None else conversation.options.get("tools")
        return {**self._tokenizer.special, **conversation.options, **values, "tools": tools}

    def _render(self, conversation: Conversation, open_reply: bool = False) -> str:
        return self._template_for(conversation).render(self._values(conversation, open_reply))

    def _try_render(self, conversation: Conversation, open_reply: bool = False) -> str | None:
        """For conversations that are made up here, which a template has every right to refuse."""
        try:
            return self._render(conversation, open_reply)
        except TemplateTimeout:
            raise
        except ConfigError:
            return None


class _Tokens:
    """The tokens of a text, with the positions in it at which they start and stop."""

    def __init__(self, text: str, tokenizer: Tokenizer, added_ids: frozenset[int]) -> None:
        encoding = tokenizer.inner.encode(text, add_special_tokens=False)
        self._text, self._eos = text, tokenizer.eos
        self._added = np.array([index for index, token in enumerate(encoding.ids) if token in added_ids], int)
        self.ids = np.array(encoding.ids, np.uint32)
        self.starts, self.stops = np.reshape(encoding.offsets, (-1, 2)).T

    def added_token_before(self, position: int) -> int | None:
        """The index of the added token that the text up to `position` ends with, apart from white space."""
        earlier = self._added[self.starts[self._added] < position]
        is_last = len(earlier) and not self._text[self.stops[earlier[-1]] : position].strip()
        return int(earlier[-1]) if is_last else None

    def id_before(self, position: int) -> int | None:
        token = self.added_token_before(position)
        return None if token is None else int(self.ids[token])

    def is_before_eos(self, position: int) -> bool:
        return bool(np.any((self.starts == position) & (self.ids == self._eos)))

    def through_closing_token(self, stop: int, turn_stop: Callable[[], int]) -> int:
        """Extends a reply that ends at `stop` over the added token that closes it, if there is one.

        Other text may come between them only if it is part of the turn, which ends at `turn_stop()`.
        """
        later = self._added[self.stops[self._added] > stop]
        if not len(later):
            return stop
        token = later[0]
        if self._text[stop : self.starts[token]].strip() and self.stops[token] > turn_stop():
            return stop
        for distance, following in enumerate(later):  # several tokens may close it, of which the last is the end token
            if following != token + distance:
                break
            if self.ids[following] == self._eos:
                return int(self.stops[following])
        return int(self.stops[token])
