"""Counts what is left out or doubtful as the data is read, so that each kind of fault takes one warning."""

import collections


class Notes:
    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._first_places: dict[tuple[str, str], str] = {}

    def add(self, unit: str, place: str, fault: str) -> None:
        """Counts one `unit`, such as a record, that has this fault."""
        self._counts[unit, fault] += 1
        self._first_places.setdefault((unit, fault), place)

    def messages(self) -> list[str]:
        return [
            f"in {count:,} {unit}{'s' * (count > 1)} (first: {self._first_places[unit, fault]}), {fault}"
            for (unit, fault), count in self._counts.items()
        ]
