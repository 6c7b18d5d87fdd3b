"""What the benchmarks' command lines share."""

import argparse
from collections.abc import Callable, Collection


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(command, description=description, formatter_class=formatter)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Python 3.11's `choices` refuses an empty list of positional arguments."""

    def checked(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"there is no {text}; choose from {', '.join(names)}")
        return text

    return checked
