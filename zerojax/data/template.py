"""Renders a model's Jinja template, which is untrusted code, in a sandbox and with a time limit."""

import datetime
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes, sandbox

from zerojax.errors import ConfigError

_SECONDS = 10.0  # of processor time for one conversation, where real templates take milliseconds
_MAX_RESULT_SIZE = 2**20  # items of a repetition, or bits of a number
_GENERATION_TAGS = {"generation": "filter _generated", "endgeneration": "endfilter"}  # transformers' tags
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode reserves for a program's own use
# Tokens must not depend on the day on which they are made. This is the date that Llama 3 writes if it has no clock.
_TODAY = datetime.datetime(2024, 7, 26)


class TemplateTimeout(ConfigError):
    """A template that ran out of time, which no other conversation should wait for."""


class Template(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, set up as in transformers. Only loops and calls can repeat work, so they check the deadline."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, source: str) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self._deadline, self._shows_tags = 0.0, False
        self.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        self.filters["_timed"] = jinja2.pass_context(lambda _, items: self._timed(items))
        self.filters["_generated"] = lambda text: f"{_OPEN}{text}{_CLOSE}" if self._shows_tags else text
        self.filters["random"] = self.filters["first"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        plain = re.sub(r"(\{%[-+]?\s*)((?:end)?generation)\b", lambda tag: tag[1] + _GENERATION_TAGS[tag[2]], source)
        self._has_tags = plain != source
        try:
            tree = self.parse(plain)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno, environment=self)
            self._compiled = self.from_string(tree)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            where = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            cause = getattr(error, "message", "it is nested too deeply")
            raise ConfigError(f"the chat template{where}: {cause}; set data.chat_template to a correct one") from None

    def render(self, values: Mapping[str, Any]) -> str:
        self._deadline = time.thread_time() + _SECONDS
        try:
            return self._compiled.render(values)
        except Exception as error:  # a template's expressions can raise anything
            kind = TemplateTimeout if time.thread_time() > self._deadline else ConfigError
            raise kind(f"the chat template fails on these messages: {error}") from None

    def generated_ranges(self, text: str, values: Mapping[str, Any]) -> list[tuple[int, int]]:
        """Returns the start and stop of what each `{% generation %}` block wrote of `text`, which `values` gave."""
        if not self._has_tags:
            return []
        self._shows_tags = True
        try:
            tagged = self.render(values)
        finally:
            self._shows_tags = False
        if tagged.replace(_OPEN, "").replace(_CLOSE, "") != text:  # the template edits the output of its blocks
            return []
        opened, ranges = [], []
        for earlier, tag in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", tagged)):
            if tag[0] == _OPEN:
                opened.append(tag.start() - earlier)
            elif opened:
                ranges.append((opened.pop(), tag.start() - earlier))
        return ranges

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self._check_deadline()
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for value, times in [(left, right)] if operator == "**" else [(left, right), (right, left)]:
            if isinstance(times, int) and isinstance(value, Sized | int):
                size = len(value) if isinstance(value, Sized) else value.bit_length()
                if size * (times if operator == "**" or isinstance(value, Sized) else 1) > _MAX_RESULT_SIZE:
                    _refuse(f"the result of a {operator} is too large; set data.chat_template to another")
        return super().call_binop(context, operator, left, right)

    def _timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._check_deadline()
            yield item

    def _check_deadline(self) -> None:
        if time.thread_time() > self._deadline:
            _refuse(f"it runs for more than {_SECONDS:g} s; set data.chat_template to another")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
