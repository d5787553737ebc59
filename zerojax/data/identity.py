"""Tells whether two hosts, or a run and its checkpoint, have the same data, and names the files that differ."""

import dataclasses
import functools
import hashlib
import os
import zlib
from collections.abc import Mapping
from typing import Any

import jax

from zerojax.data.corpus import Corpus
from zerojax.data.remote import location
from zerojax.data.token_files import TokenFile
from zerojax.errors import ConfigError, format_list
from zerojax.runtime.hosts import Hosts


class DataIdentity:
    """It is made of checksums from the cache, so it covers every token without reading any."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    @functools.cached_property
    def fingerprint(self) -> str:
        """Depends on the tokens, their order and weights, and not on the names or the encodings of the files."""
        return f"{self._corpus.tokens}:{hashlib.sha256(' '.join(self._corpus.checksums).encode()).hexdigest()[:16]}"

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        """Each file's checksum, by its path from the folder that holds them all, which may be anywhere."""
        files = {location(file): checksum for file, checksum in self._corpus.files.items()}
        top = os.path.commonpath([path.parent for path in files]) if files else ""
        return {str(path.relative_to(top)): checksum for path, checksum in files.items()}

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps for `change_since`."""
        shares = {"data_shares": list(self._corpus.shares)} if self._corpus.shares else {}
        return {"data": self.fingerprint, "data_files": self._files} | shares

    def change_since(self, record: Mapping[str, Any]) -> str | None:
        """Says how the data differs from that of a checkpoint's `record`, if it does."""
        changed = "the text is not the one that the checkpoint was trained on"
        if record.get("data") == self.fingerprint:
            return None
        if (before := record.get("data_shares", [])) != list(self._corpus.shares):
            was, now = (", ".join(shares) or "unweighted" for shares in (before, self._corpus.shares))
            message = f"data.weights is not what the checkpoint was trained with: the shares were {was}, and are {now}"
            if (files := record.get("data_files", self._files)) != self._files:
                message += f"; also, {_differences(files, self._files, 'is gone', 'is new')}"
            return message
        if "data_files" in record:
            return f"{changed}: {_differences(record['data_files'], self._files, 'is gone', 'is new')}"
        if record.get("data") == self._fingerprint_of_the_ends():
            return None
        # The version that recorded no files may have counted other tokens of a chat in the loss.
        if self._corpus.has_chats and str(record.get("data")).startswith(f"{self._corpus.tokens}:"):
            return None
        return f"{changed}, or the earlier version of zerojax that wrote it made other tokens of the same files"

    def check_hosts_agree(self, hosts: Hosts) -> None:
        """Raises on every process if any two have different data."""
        (first, expected), *others = hosts.exchange("compare data", self.fingerprint).items()
        if (other := next((process for process, theirs in others if theirs != expected), None)) is not None:
            # The list of files can be long, so only these two processes send theirs.
            listed = self._files if jax.process_index() in (first, other) else None
            files = hosts.exchange("compare data files", listed)
            differences = _differences(files[first], files[other], *(f"is only on process {p}" for p in (first, other)))
            raise ConfigError(
                f"processes {first} and {other} have different configs or data, as the text's fingerprint shows: in "
                f"{self._corpus.name}, {differences}; start all of them with the same files and settings"
            )

    def _fingerprint_of_the_ends(self) -> str:
        """What a checkpoint without a list of files holds. It was made without the boundaries at start tokens."""
        first, last = (
            dataclasses.replace(part, bos=None) if isinstance(part, TokenFile) else part
            for part in (self._corpus.parts[0], self._corpus.parts[-1])
        )
        ends = [*first.read(0, 2**20), *last.read(max(0, len(last) - 2**20), len(last))]
        return f"{self._corpus.tokens}:{zlib.crc32(b''.join(end.tobytes() for end in ends)):08x}"


def _differences(one: dict[str, str], other: dict[str, str], only_in_one: str, only_in_other: str) -> str:
    lost, gained = ({name: a[name] for name in a if name not in b} for a, b in [(one, other), (other, one)])
    renamed = set(lost.values()) & set(gained.values())
    found = [f"{name} differs" for name in one if name in other and one[name] != other[name]]
    found += [f"{name} {only_in_one}" for name, checksum in lost.items() if checksum not in renamed]
    found += [f"{name} {only_in_other}" for name, checksum in gained.items() if checksum not in renamed]
    return format_list(found, 8) or ("the files are in another order" if one else "the default text differs")
