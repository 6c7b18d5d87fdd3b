"""How a group's first process decides each agreement. It does no I/O.

An agreement has a topic, and comes about when every process has given its word on it. Until then
a process may take its word back. Only the first process decides which happened, so all that are
told of an agreement are told the same, and one that has withdrawn was in none.
"""

from typing import Any

Answers = dict[int, list[Any] | None]
"""By the rank to be told: all the words in the order of the ranks, or None for a withdrawal."""


class Tally:
    def __init__(self, size: int) -> None:
        self._size = size
        self._words: dict[str, dict[int, Any]] = {}

    def give(self, topic: str, rank: int, word: Any) -> Answers:
        words = self._words.setdefault(topic, {})
        words[rank] = word
        if len(words) < self._size:
            return {}
        del self._words[topic]
        in_order = [words[each] for each in range(self._size)]
        return dict.fromkeys(words, in_order)

    def withdraw(self, topic: str, rank: int) -> Answers:
        if rank not in (words := self._words.get(topic, {})):
            return {}  # Its answer is on the way.
        del words[rank]
        if not words:
            del self._words[topic]
        return {rank: None}
