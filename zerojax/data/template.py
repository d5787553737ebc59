"""Renders a model's Jinja template, which is untrusted code, in a sandbox and with a time limit."""

import datetime
import json
import re
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes, sandbox

from zerojax.errors import ConfigError

_SECONDS = 10.0  # of processor time for one conversation, where real templates take milliseconds
_MAX_RESULT_SIZE = 2**20  # items of a repetition, or bits of a number
_GENERATION_TAGS = {"generation": "if true", "endgeneration": "endif"}  # transformers' tags, which print nothing


class Template(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, set up as in transformers. Only loops and calls can repeat work, so they check the deadline."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, source: str) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        self.filters["_timed"] = jinja2.pass_context(lambda _, items: self._timed(items))
        self.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        self._deadline = 0.0
        plain = re.sub(r"(\{%[-+]?\s*)((?:end)?generation)\b", lambda tag: tag[1] + _GENERATION_TAGS[tag[2]], source)
        try:
            tree = self.parse(plain)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno, environment=self)
            self._compiled = self.from_string(tree)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            where = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            cause = getattr(error, "message", "it is nested too deeply")
            raise ConfigError(f"the chat template{where}: {cause}; set data.chat_template to a correct one") from None

    def render(self, **values: Any) -> str:
        self._deadline = time.thread_time() + _SECONDS
        try:
            return self._compiled.render(**values)
        except Exception as error:  # a template's expressions can raise anything
            raise ConfigError(f"the chat template fails on these messages: {error}") from None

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
