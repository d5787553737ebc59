"""Renders a model's Jinja template, which is untrusted code, in a process with limits on its time and memory."""

import atexit
import contextlib
import functools
import io
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from zerojax.data import template_worker
from zerojax.data.template_worker import CLOSE, GENERATION_TAG, OPEN
from zerojax.errors import ConfigError

_SECONDS = 10.0  # of processor time for one conversation, where real templates take milliseconds
_SPARE_BYTES, _GROWTH = 2**28, 32  # it may take this much memory, and this much for each byte of the conversation
_MAX_SOURCE_CHARACTERS = 2**20


class TemplateTimeout(ConfigError):
    """A template that ran out of time or memory, which no other conversation should wait for."""


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > _MAX_SOURCE_CHARACTERS:
            raise ConfigError(
                f"the chat template has more than {_MAX_SOURCE_CHARACTERS} characters; "
                "set data.chat_template to another"
            )
        self._source, self._has_tags = source, bool(GENERATION_TAG.search(source))
        self.render(None)

    def generated_ranges(self, text: str, values: Mapping[str, Any]) -> list[tuple[int, int]]:
        """Returns the start and stop of what each `{% generation %}` block wrote of `text`, which `values` gave."""
        if not self._has_tags:
            return []
        tagged = self.render(values, shows_tags=True)
        if tagged.replace(OPEN, "").replace(CLOSE, "") != text:  # the template edits the output of its blocks
            return []
        opened, ranges = [], []
        for earlier, tag in enumerate(re.finditer(f"[{OPEN}{CLOSE}]", tagged)):
            if tag[0] == OPEN:
                opened.append(tag.start() - earlier)
            elif opened:
                ranges.append((opened.pop(), tag.start() - earlier))
        return ranges

    def render(self, values: Mapping[str, Any] | None, shows_tags: bool = False) -> str:
        """Without `values`, it only compiles the template."""
        pickler = pickle.Pickler(request := io.BytesIO())
        pickler.fast = True  # the limits follow the request's size, so a text that is repeated has to count each time
        pickler.dump((self._source, shows_tags, values))
        answer = _worker_of(os.getpid()).ask(request.getvalue())
        if "text" in answer:
            return answer["text"]
        if "syntax" in answer:
            raise ConfigError(f"the chat template{answer['syntax']}; set data.chat_template to a correct one")
        if "limit" in answer:
            raise TemplateTimeout(f"the chat template is stopped: {answer['limit']}; set data.chat_template to another")
        raise ConfigError(f"the chat template fails on these messages: {answer['failure']}")


class _Worker:
    """Starts `template_worker` when it is first needed, and again whenever it has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, request: bytes) -> dict[str, str]:
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            line = b""
            try:
                with contextlib.suppress(BrokenPipeError):
                    pickle.dump((_SECONDS, _SPARE_BYTES + _GROWTH * len(request), request), process.stdin)
                    process.stdin.flush()
                line = process.stdout.readline()
            finally:
                if not line.endswith(b"\n"):  # also after an interrupt, or the next request would get this answer
                    self._stop()
        if line.endswith(b"\n"):
            return json.loads(line)
        if process.returncode == -signal.SIGPROF:
            return {"limit": f"it runs for more than {_SECONDS:g} s"}
        return {"limit": f"the process that renders it ended with status {process.returncode}"}

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", template_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the trainer. The worker ends when its input closes.
            )
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
            process.wait()


@functools.cache
def _worker_of(process_id: int) -> _Worker:
    """A forked process must not share its parent's pipes."""
    return _Worker()
