"""Times, counts and lists of names, as messages and reports have them."""

from collections.abc import Sequence
from datetime import datetime, timezone

MOST_NAMED = 10
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def now() -> datetime:
    return datetime.now(timezone.utc)


def time_text(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(text: str) -> datetime:
    """A time in UTC, as we and the API server write them. Fractions of a second are dropped."""
    # A node writes its own conditions' times, and may give year 0, which Python does not have.
    return datetime.fromisoformat(max(text[:19], "1970-01-01T00:00:00") + "+00:00")


def age(moment: datetime) -> int:
    """In seconds."""
    return int((now() - moment).total_seconds())


def ago(moment: datetime) -> str:
    seconds = age(moment)
    if seconds < -60:
        return "in the future"
    for unit, length in _UNITS:
        if seconds >= 2 * length:
            return f"{seconds // length} {unit}s ago"
    return f"{count(max(seconds, 0), 'second')} ago"


def when(moment: datetime) -> str:
    return f"{time_text(moment)} ({ago(moment)})"


def duration(seconds: int) -> str:
    """As --down-for takes it: 90 is 1m30s."""
    parts = ((seconds // 3600, "h"), (seconds // 60 % 60, "m"), (seconds % 60, "s"))
    return "".join(f"{number}{unit}" for number, unit in parts if number) or "0s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
