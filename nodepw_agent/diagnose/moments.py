"""Comparing time stamps. Line numbers will not do: logs come reversed, or in any order."""

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Literal, NamedTuple

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
_CLOCK = r"(\d\d):(\d\d):(\d\d(?:[.,]\d+)?)"
# Further apart than this, stamps without a year may lie on either side of a New Year.
_YEARLESS_REACH = 90 * 86400


class Place(NamedTuple):
    """Where a message is: in which log, by its number, and on which line."""

    source: int
    line: int
    stamp: bytes


class _Moment(NamedTuple):
    # Only moments on the same clock can be compared.
    clock: Literal["utc", "local", "yearless", "age"]
    seconds: float


def is_later(one: Place, other: Place) -> bool:
    """By their stamps where those compare, else by their order in the input."""
    first, second = _moment(one.stamp), _moment(other.stamp)
    if first and second:
        gap = first.seconds - second.seconds
        if first.clock != second.clock:
            return one.source == other.source and one > other
        if gap and (first.clock != "yearless" or abs(gap) < _YEARLESS_REACH):
            return gap > 0
    return one > other


def seconds_between(earlier: bytes, later: bytes) -> float | None:
    """None if the stamps cannot be compared."""
    first, second = _moment(earlier), _moment(later)
    if not (first and second and first.clock == second.clock):
        return None
    gap = second.seconds - first.seconds
    return gap if first.clock != "yearless" or abs(gap) < _YEARLESS_REACH else None


def is_surely_before(stamp: bytes, time: datetime) -> bool:
    """Whether the latest time that the stamp can mean is no later than `time`, to the second.

    A stamp without a zone is taken to be in this machine's.
    """
    moment, now = _moment(stamp), datetime.now()
    if not moment:
        return False
    seconds = moment.seconds
    if moment.clock == "age":  # The listing cannot have been made later than now.
        seconds += now.timestamp()
    elif moment.clock != "utc":
        try:
            local = datetime.fromtimestamp(seconds, timezone.utc).replace(tzinfo=None)
            if moment.clock == "yearless":
                local = local.replace(year=now.year)
                if local > now + timedelta(days=1):
                    local = local.replace(year=now.year - 1)
            seconds = local.timestamp()
        except (ValueError, OverflowError):  # Such as 29 February, in a year without one.
            return False
    return int(seconds) <= time.timestamp()


def is_age(stamp: bytes) -> bool:
    """Whether it is an event's age, such as 2m6s."""
    return stamp.endswith((b"s", b"m", b"h", b"d", b"y"))


def when(stamp: bytes) -> str:
    """The stamp for a person to read; empty if it is not understood."""
    moment = _moment(stamp)
    if not moment:
        return ""
    if moment.clock == "age":
        return f"{stamp.decode()} before the listing"
    if stamp.isdigit():
        return datetime.fromtimestamp(moment.seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return stamp.decode()


def _moment(stamp: bytes) -> _Moment | None:
    text = stamp.decode("ascii", "replace")
    if re.fullmatch(r"\d{16}", text):
        return _Moment("utc", int(text) / 1e6)
    if re.fullmatch(r"(\d+[smhdy])+", text):
        parts = re.findall(r"(\d+)(\w)", text)
        return _Moment("age", -sum(int(number) * _UNITS[unit] for number, unit in parts))
    with suppress(ValueError):  # Such as month 13.
        if found := re.fullmatch(rf"(\d+)-(\d+)-(\d+)[T ]{_CLOCK}(Z|[+-]\d\d:?\d\d)?", text):
            *parts_of_time, zone = found.groups("")
            return _Moment("utc" if zone else "local", _seconds(*parts_of_time) - _offset(zone))
        if found := re.fullmatch(rf"([A-Z][a-z]{{2}}|\d\d) *(\d\d?) {_CLOCK}", text):
            month, *rest = found.groups()
            month = month if month.isdigit() else str(_MONTHS.index(month) + 1)
            return _Moment("yearless", _seconds("2000", month, *rest))
    return None


def _seconds(year: str, month: str, day: str, hour: str, minute: str, second: str) -> float:
    midnight = datetime(int(year), int(month), int(day), tzinfo=timezone.utc)
    since = timedelta(hours=int(hour), minutes=int(minute), seconds=float(second.replace(",", ".")))
    return midnight.timestamp() + since.total_seconds()


def _offset(zone: str) -> int:
    if zone in ("", "Z"):
        return 0
    return (int(zone[1:3]) * 3600 + int(zone[-2:]) * 60) * (-1 if zone[0] == "-" else 1)
