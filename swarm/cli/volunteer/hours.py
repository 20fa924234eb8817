"""The weekly hours in which a machine is lent, in local time."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from swarm.errors import InputError

_DAYS = "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"
_DAY_MINUTES = 24 * 60
_WEEK_MINUTES = 7 * _DAY_MINUTES
_TIMES = re.compile(r"([0-9]{1,2}):([0-5][0-9])-([0-9]{1,2}):([0-5][0-9])$")


def _day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(name)


def _days(text: str) -> list[int]:
    days = []
    for part in text.split(","):
        first_name, dash, last_name = part.strip().partition("-")
        first = _day(first_name)
        last = _day(last_name) if dash else first
        days += [(first + offset) % 7 for offset in range((last - first) % 7 + 1)]
    return days


def _minutes_of(window: str) -> set[int]:
    """Return the minutes of the week that a window covers. One that passes midnight belongs to the day it starts on."""
    start = 0
    end = _DAY_MINUTES
    days_text = window
    if times := _TIMES.search(window):
        start = 60 * int(times[1]) + int(times[2])
        end = 60 * int(times[3]) + int(times[4])
        days_text = window[: times.start()].strip()
    if start >= _DAY_MINUTES or end > _DAY_MINUTES or start == end:
        raise ValueError(window)
    if end < start:
        end += _DAY_MINUTES
    days = range(7) if times and not days_text else _days(days_text)
    return {(day * _DAY_MINUTES + minute) % _WEEK_MINUTES for day in days for minute in range(start, end)}


def _minute_of_week(moment: datetime) -> int:
    return moment.weekday() * _DAY_MINUTES + 60 * moment.hour + moment.minute


class Hours:
    """A union of windows such as `22:00-07:00`, `mon-fri 19:00-08:00` and `sat,sun`. With none, it is all the time."""

    def __init__(self, windows: Sequence[str] = ()) -> None:
        self._minutes: set[int] = set() if windows else set(range(_WEEK_MINUTES))
        for window in windows:
            try:
                self._minutes |= _minutes_of(window.strip().lower())
            except ValueError:
                raise InputError(
                    "--hours takes days, two different times or both, as in 22:00-07:00, sat,sun or "
                    f"'mon-fri 19:00-08:00', not {window[:80]!r}"
                ) from None

    def next_start(self, now: datetime) -> datetime | None:
        """Return when the next window starts by the wall clock, or None if `now` is inside one."""
        minute = _minute_of_week(now)
        if minute in self._minutes:
            return None
        ahead = next(ahead for ahead in range(_WEEK_MINUTES) if (minute + ahead) % _WEEK_MINUTES in self._minutes)
        return now.replace(second=0, microsecond=0) + timedelta(minutes=ahead)
