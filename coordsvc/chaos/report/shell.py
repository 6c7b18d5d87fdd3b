"""Shows a command so that it can be pasted into a shell."""

import re
from itertools import groupby

_NOT_FROM_A_FILE_NAME = re.compile("[\ud800-\udc7f\udd00-\udfff]")


def pasteable(command: str) -> str:
    """Takes what `shlex.join` gave. Whatever cannot be printed is spelt out in `$'...'`."""
    parts = []
    for can_print, group in groupby(_NOT_FROM_A_FILE_NAME.sub("?", command), key=str.isprintable):
        text = "".join(group)
        if not can_print:  # It is within single quotes, then.
            text = f"'${repr(text.encode(errors='surrogateescape'))[1:]}'"
        parts.append(text)
    return "".join(parts)
