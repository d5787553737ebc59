"""The process in which chat templates, which are untrusted code, are compiled and rendered.

Jinja's sandbox keeps a template away from Python, but lets it take any amount of memory or time, often within one call.
So the system limits both for this process. It is run as a script, and imports nothing from zerojax or JAX.

It reads pickled `(seconds, bytes, request)` from its input, where the request is a pickle of `render`'s arguments. It
answers each with a line of JSON that has one of the keys `text`, `syntax`, `failure` and `limit`.
"""

import contextlib
import datetime
import functools
import json
import pickle
import re
import resource
import signal
import sys
from collections.abc import Mapping, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import sandbox

OPEN, CLOSE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode reserves for a program's own use
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)((?:end)?generation)\b")  # transformers' tags

_AS_FILTER = {"generation": "filter _generated", "endgeneration": "endfilter"}
_MAX_RESULT_SIZE = 2**20  # items of a repetition, or bits of a number
_SPARE_CHARACTERS, _GROWTH = 2**20, 8  # a text may have this many characters, and this many for each byte of a request
_MESSAGE_CHARACTERS = 300
# Tokens must not depend on the day on which they are made. This is the date that Llama 3 writes if it has no clock.
_TODAY = datetime.datetime(2024, 7, 26)


class _TooLarge(Exception):
    pass


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, set up as in transformers."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, shows_tags: bool) -> None:
        # The optimizer would compute constant expressions, even those of a branch that is never taken.
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False)
        self.filters["tojson"] = _to_json
        self.filters["_generated"] = lambda text: f"{OPEN}{text}{CLOSE}" if shows_tags else text
        self.filters["random"] = self.filters["first"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, "documents": None}

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Refuses at once the arithmetic that would otherwise run until the time is up."""
        for value, times in [(left, right)] if operator == "**" else [(left, right), (right, left)]:
            if isinstance(times, int) and isinstance(value, Sized | int):
                size = len(value) if isinstance(value, Sized) else value.bit_length()
                if size * (times if operator == "**" or isinstance(value, Sized) else 1) > _MAX_RESULT_SIZE:
                    raise _TooLarge(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(source: str, shows_tags: bool) -> jinja2.Template:
    return _Environment(shows_tags).from_string(GENERATION_TAG.sub(lambda tag: tag[1] + _AS_FILTER[tag[2]], source))


def render(source: str, shows_tags: bool, values: Mapping[str, Any] | None) -> dict[str, str]:
    """Without `values`, it only compiles."""
    try:
        template = _compile(source, shows_tags)
    except jinja2.TemplateSyntaxError as error:
        return {"syntax": f", line {error.lineno}: {error.message}"[:_MESSAGE_CHARACTERS]}
    except (RecursionError, SyntaxError):
        return {"syntax": ": it is nested too deeply"}
    return {"text": "" if values is None else template.render(values)}


def _answer(request: bytes, memory: int) -> str:
    try:
        answer = render(*pickle.loads(request))
        if len(answer.get("text", "")) > (longest := _SPARE_CHARACTERS + _GROWTH * len(request)):
            raise _TooLarge(f"its text is too large, at more than {longest} characters")
        return json.dumps(answer)
    except MemoryError:
        return json.dumps({"limit": f"it needs more than {memory >> 20} MiB of memory"})
    except Exception as error:  # a template's expressions can raise anything
        return json.dumps({"limit" if isinstance(error, _TooLarge) else "failure": str(error)[:_MESSAGE_CHARACTERS]})


def _limit_memory(size: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # the hard limit is lower still, or the system has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (size, resource.getrlimit(resource.RLIMIT_AS)[1]))


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even within a call into C
    while sys.stdin.buffer.peek(1):  # type: ignore[attr-defined, union-attr]
        _limit_memory(resource.getrlimit(resource.RLIMIT_AS)[1])
        seconds, memory, request = pickle.load(sys.stdin.buffer)
        _limit_memory(memory)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = _answer(request, memory)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(answer, flush=True)


if __name__ == "__main__":
    main()
