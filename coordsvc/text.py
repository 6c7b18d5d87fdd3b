"""Shows values to people, on a terminal or a page."""


def printable(text: str) -> str:
    """Users' text must not act as a control code, forge a line, or reverse what follows it."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def duration(seconds: float) -> str:
    if 0 < seconds < 0.1:
        return f"{seconds * 1000:.1f}ms"
    if seconds < 120:
        return f"{seconds:.1f}s"
    return f"{seconds / 60:.0f}m" if seconds < 7200 else f"{seconds / 3600:.1f}h"


def joining(stage: str, steps_behind: int | None) -> str:
    if not steps_behind:
        return stage
    return f"{stage}, {steps_behind:,} step{'s' * (steps_behind > 1)} behind"


def number(value: float) -> str:
    return f"{value:.6g}"
