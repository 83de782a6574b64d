"""Reads MovieLens ratings as people have them: `u.data`, `ratings.csv`, `ratings.dat` and RecBole's `.inter`."""

import codecs
import contextlib
import csv
import itertools
import math
import re
from array import array
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_COLUMNS = {
    "user": ("user", "userid", "uid"),
    "item": ("item", "itemid", "movie", "movieid"),
    "rating": ("rating",),
    "timestamp": ("timestamp", "time", "date"),
}
_EXPECTED = "each line needs a user, an item, a rating and a timestamp, as in MovieLens's u.data or ratings.csv"
# What pandas, R, databases and spreadsheets write in place of a value.
_ERRORS = r"#[^\W\d][\w/]*[!?]|#DIV/0!|#N/A( N/A)?|#(NA|NV|N/D|N/B|N/V|GETTING_DATA)|#{3,}"
_MISSING = re.compile(
    rf"{_ERRORS}|Err:\d+|[-+]?(nan(\(ind\))?|inf(inity)?|1\.#\w+)|n[/.]?a\.?|nat|null|nil|none|undefined|missing|unknown"
    r"|<(na|null|nil)>|\(null\)|\[null\]|\(blank\)|\\N|[-\u2013\u2014?.]+",
    re.IGNORECASE,
)
_COMMENT = re.compile(rf"(?!({_ERRORS})(\s*([\t,;|]|::)| +[^\s#]+ +\d))#", re.IGNORECASE)
"""A line that starts with `#`, unless that is a spreadsheet's error in the first field."""
_PREAMBLE = 20  # Lines that may come before the header.


class Ratings(NamedTuple):
    """A row for each rating. Users and items are numbered from 0."""

    users: Tensor
    items: Tensor
    clicks: Tensor
    times: Tensor


class RatingsError(ValueError):
    """The file cannot be read as ratings. The message names the line and the cause."""


def read(path: Path) -> Ratings:
    """A rating of 4 or more is a click."""
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    ids, values = array("q"), array("d")
    for number, (user, item, rating, time) in _records(path):
        try:
            if user not in users:
                _check_id("user", user)
            if item not in items:
                _check_id("item", item)
            values.extend((_rating(rating), _seconds(time)))
        except ValueError as error:
            raise RatingsError(f"{path}, line {number}: {error}; correct or remove the line") from None
        ids.extend((users.setdefault(user, len(users)), items.setdefault(item, len(items))))
    if not ids:
        raise RatingsError(f"{path} holds no ratings; {_EXPECTED}")
    user_ids, item_ids = torch.frombuffer(ids, dtype=torch.int64).view(-1, 2).T
    ratings, times = torch.frombuffer(values, dtype=torch.float64).view(-1, 2).T
    return Ratings(user_ids, item_ids, (ratings >= 4).float(), times)


def _check_id(column: str, text: str) -> None:
    if not text:
        raise ValueError(f"the {column} is empty")
    if _MISSING.fullmatch(text):
        raise ValueError(f"the {column} {text!r} stands for a missing value or a spreadsheet's error")


def _rating(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (rating := float(text.replace(",", "."))) <= 5:
            return rating
    raise ValueError(f"the rating {text!r} is not a number from 0 to 5")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(seconds := float(text)):
            return seconds
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise ValueError(f"the timestamp {text!r} is neither seconds nor a date like 1997-12-04 15:55:49") from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, without blank ones and comments."""
    try:
        with path.open("rb") as raw:
            head = raw.peek(4)[:4]
            if head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
                raise RatingsError(f"{path} is an archive or a workbook; pass the ratings in it as a text file")
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        with path.open(encoding=encoding, errors="backslashreplace") as file:
            for number, line in enumerate(file, 1):
                if line.strip(' \t\n,;|"\x1a\xa0') and not _COMMENT.match(line):
                    yield number, line.rstrip("\n")
    except OSError as error:
        raise RatingsError(f"{path} cannot be read ({error.strerror}); pass a ratings file such as u.data") from None


def _separator(line: str) -> str | None:
    return next((mark for mark in ("::", "\t", ";", ",", "|") if line.count(mark) >= 2), None)


def _split(line: str, separator: str | None) -> list[str]:
    if '"' in line and separator != "::" and len(line) < csv.field_size_limit():
        fields = next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
    else:
        fields = line.split(separator)
    return [field.strip() for field in fields]


def _header(fields: list[str]) -> dict[str, int]:
    """Where each column that `fields` names is. RecBole adds a type to each name, after a colon."""
    names = [re.sub("[^a-z]", "", field.partition(":")[0].lower()) for field in fields]
    return {column: i for column, known in _COLUMNS.items() for i, name in enumerate(names) if name in known}


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number, and its user, item, rating and timestamp."""
    lines = _lines(path)
    first = list(itertools.islice(lines, _PREAMBLE))
    if not first:
        return
    separator, places, header = _separator(first[0][1]), [0, 1, 2, 3], None
    for at, (number, line) in enumerate(first):
        fields = _split(line, _separator(line))
        if len(found := _header(fields)) >= 3:
            if missing := [column for column in _COLUMNS if column not in found]:
                raise RatingsError(f"{path}, line {number}: the header has no {missing[0]} column; {_EXPECTED}")
            separator, places, header, first = _separator(line), list(found.values()), fields, first[at + 1 :]
            break
        if fields and fields[0].isdigit():  # Data, so there is no header.
            break
    width = max(i for i, name in enumerate(header) if name) + 1 if header else 4
    for number, line in itertools.chain(first, lines):
        fields = _split(line, separator)
        if len(fields) <= max(places) or any(fields[width:]):
            raise RatingsError(
                f"{path}, line {number}: {line[:60]!r} has {len(fields)} fields, not {width}; {_EXPECTED}"
            )
        if fields != header:  # Joined files repeat it.
            yield number, [fields[place] for place in places]
