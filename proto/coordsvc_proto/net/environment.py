"""Reads environment variables."""

import re
import signal
from collections.abc import Mapping

from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import DEFAULT_ADDRESS, Address, parse_addresses

STACKS_SIGNAL = signal.SIGURG
"""A launcher asks for a worker's stacks with it. By default a process ignores it."""
ENDED_WITH_GROUP = 75
"""The exit status of a process that ends itself because a mate in its group is gone."""


class Environment:
    """Variables as people set them: surrounding spaces do not count, and empty means unset."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    def text(self, name: str) -> str | None:
        return self._variables.get(name, "").strip() or None

    def integer(self, name: str | None) -> int | None:
        if name is None or (text := self.text(name)) is None:
            return None
        if not re.fullmatch(r"\+?[0-9]{1,18}", text):
            raise Invalid(f"{name} is {text!r}; set it to a whole number from 0 up")
        return int(text)

    def addresses(self, given: str | None) -> list[Address]:
        if given is not None:
            return parse_addresses(given)
        text = self.text("COORDSVC_ADDRESS") or DEFAULT_ADDRESS
        return parse_addresses(text, "COORDSVC_ADDRESS")
