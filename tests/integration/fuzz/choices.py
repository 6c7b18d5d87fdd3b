"""Reads a fuzzer's bytes as decisions, so that a small mutation is a small change of plan."""

import random


class Choices:
    """Once the bytes run out, every decision is the first and plainest one."""

    def __init__(self, data):
        self._data = data
        self._at = 0

    def __bool__(self):
        return self._at < len(self._data)

    def take(self, size):
        self._at += size
        return self._data[self._at - size : self._at]

    def below(self, stop):
        return int.from_bytes(self.take(1 if stop <= 256 else 3)) % stop

    def pick(self, options):
        return options[self.below(len(options))]

    def one_in(self, times):
        return self.below(times) == times - 1

    def damage(self, data):
        """`data` with a few bytes replaced, added or removed."""
        for _ in range(1 + self.below(3)):
            at = self.below(len(data) + 1)
            data = data[:at] + self.take(self.below(4)) + data[at + self.pick([1, 0, 2, 64]) :]
        return data


def seeded(seed, longest):
    """An input that needs no fuzzer. Changing this changes what every seed means."""
    chance = random.Random(seed)
    return chance.randbytes(chance.randint(longest // 4, longest))
