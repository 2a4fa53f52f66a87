"""Parsers for the text of one cell: numbers, amounts, dates, lists and vectors.

The CLI imports this module at start-up, so it may import only the standard library.
"""

import math
import re
from collections.abc import Iterable
from datetime import date, datetime

MISSING_MARKERS = frozenset(
    {"", "na", "n/a", "nan", "nat", "<na>", "null", "none", "-", "?"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#spill!", "#calc!"}
)
BOOLEANS = {"true": True, "false": False}
INT64_LIMIT = 1 << 63

_INT64_DIGITS = 19
_MAX_VALUE_LENGTH = 1024  # characters of an amount or a date
_CENTURY_PIVOT = 69  # as in POSIX, two-digit years from this one on are in the 1900s

_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d++)([eE][-+]?\d++)?")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_NUMERIC_IDENTIFIER = re.compile(r"\+.*|-?0\d.*|-?\d{16,}|\d+[eE]\d+|\d{1,3}([ .]\d{3}){3}")
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")

_UNIT = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪₫฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr\.?|zł|%"
_AMOUNT = re.compile(rf"([-+(]?) ?({_UNIT})? ?([-(]?)([\d.,][\d.,' ]*?) ?({_UNIT})?([-)]?)")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,' ])(\d{3}\1)*\d{3}|[1-9]\d?(,\d\d)+,\d{3}")
_TO_ASCII_PUNCTUATION = str.maketrans("\u2212\u2019\xa0\u202f\uff0e\uff0c", "-'  .,")

_MONTHS = ("january", "february", "march", "april", "may", "june", "july", "august", "september",
           "october", "november", "december")  # fmt: skip
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d|$)")
_ISO_DATE_LENGTH = len("2024-01-31")
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?: of)?([-/. ]) ?(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?"
    r"[.,]?[-/. ] ?(\d{4}|\d\d?)"
)
# 31jan2024, and the year, month and day as Chinese, Japanese and Korean write them.
_UNDELIMITED_DATE = re.compile(
    r"^(?:(\d\d?)([a-z]{3})(\d{4})|(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일])"
)
_COMPACT_DATE = re.compile(r"[12]\d{3}[01]\d[0-3]\d")
_TIME = re.compile(
    r"(?:t|,? (?:at )?)(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?:([ap])\.?m\.?)?"
    r" ?(z|utc|gmt)?([+-]\d\d:?(?:\d\d)?)?"
)

# What `repr` puts around an array's numbers: `array(`, `np.float32(`, `, dtype=float32`.
_REPR_WRAPPER = re.compile(r"[A-Za-z_][\w.]*\(|\b\w+=(?:<[^>]*>|\([^)]*\)|[^,)]*)")
_DELIMITERS_TO_SPACES = str.maketrans(dict.fromkeys("[](){}<>,;|'\"", " "))
_LIST_ENTRY = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_DICT_START = re.compile(r"""\{\s*(["']).*?\1\s*:""")


def is_number(text: str) -> bool:
    """Return whether `text` is a number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(text))


def is_missing_marker(text: str) -> bool:
    return text.strip().lower() in MISSING_MARKERS


def is_mostly_numeric(texts: Iterable[str]) -> bool:
    """Return whether at least half of the non-missing `texts` are numbers."""
    present = [text for text in texts if text.lower() not in MISSING_MARKERS]
    return 2 * sum(map(is_number, present)) >= max(len(present), 1)


def is_integer(text: str) -> bool:
    """Return whether `text` is an int64 as Python prints one: `007` and `+7` are not."""
    if not _INTEGER.fullmatch(text):
        return False
    return len(text) < _INT64_DIGITS or abs(int(text)) < INT64_LIMIT


def is_numeric_identifier(text: str) -> bool:
    """Return whether `text` parses as a number but is an identifier: `007`, `+4930`, `12E4`."""
    return bool(_NUMERIC_IDENTIFIER.fullmatch(text))


def parse_number(text: str, decimal: str = ".") -> int | float | None:
    """Return the finite number in `text`, whose decimal mark is `decimal`, or None."""
    if is_integer(text):
        return int(text)
    other_mark = "," if decimal == "." else "."
    if not is_number(text) or other_mark in text:
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def parse_amount(text: str, decimal: str = ".") -> tuple[int | float, str | None] | None:
    """Return the number and the unit in `text`, whose decimal mark is `decimal`, or None.

    Examples are `12`, `$1,200.50`, `1 200,50 €`, `(3.00)` and `12%`.
    """
    if len(text) > _MAX_VALUE_LENGTH:
        return None
    if (value := parse_number(text, decimal)) is not None:
        return value, None
    match = _AMOUNT.fullmatch(text.translate(_TO_ASCII_PUNCTUATION))
    if not match:
        return None
    leading_sign, unit_prefix, inner_sign, digits, unit_suffix, trailing_sign = match.groups()
    integer_part, mark, fraction = digits.partition(decimal)
    if _GROUPED_DIGITS.fullmatch(integer_part):
        integer_part = re.sub(r"\D", "", integer_part)
    value = parse_number(integer_part + mark + fraction, decimal)
    sign = leading_sign + inner_sign + trailing_sign
    if value is None or sign not in ("", "+", "-", "()"):
        return None
    return (-value if sign in ("-", "()") else value), unit_prefix or unit_suffix


def is_amount(text: str) -> bool:
    """Return whether `text` is an amount with either decimal mark."""
    return bool(parse_amount(text) or parse_amount(text, ","))


def parse_datetime(text: str, day_first: bool = True) -> date | datetime | None:
    """Return the date or time in `text`, or None. `day_first` resolves `01/02/24`.

    Examples are `2024-01-31`, `31/01/24` and `Jan 31, 2024 2:05 pm`.
    """
    if len(text) > _MAX_VALUE_LENGTH:
        return None
    if _ISO_DATE.match(text) and not text[-1].isalpha() and " " not in text[_ISO_DATE_LENGTH + 1 :]:
        try:
            has_time = len(text) > _ISO_DATE_LENGTH
            return datetime.fromisoformat(text) if has_time else date.fromisoformat(text)
        except ValueError:
            pass  # such as a one-digit hour, which the patterns below accept
    text = " ".join(text.lower().split())
    text = _UNDELIMITED_DATE.sub(lambda match: "-".join(filter(None, match.groups())), text)
    date_match = _DATE.match(text)
    if not date_match:
        return None
    time_text = text[date_match.end() :]
    try:
        day = _parse_date(date_match, day_first)
        if not time_text:
            return day
        time_match = _TIME.fullmatch(time_text)
        if not time_match:
            return None
        hour_text, minutes, meridiem, utc_name, offset = time_match.groups()
        hour = int(hour_text) % 12 + 12 * (meridiem == "p") if meridiem else int(hour_text)
        zone = offset or ("Z" if utc_name else "")
        return datetime.fromisoformat(f"{day}T{hour:02}{minutes}{zone}")
    except ValueError:
        return None


def is_datetime(text: str) -> bool:
    """Return whether `text` is a date or time, with the day or the month first."""
    return bool(parse_datetime(text) or parse_datetime(text, day_first=False))


def is_parsed_date(cell: object) -> bool:
    """Return whether `cell` is a date object, or is spelled YYYYMMDD."""
    return isinstance(cell, date) or bool(_COMPACT_DATE.fullmatch(str(cell)))


def _parse_date(match: re.Match[str], day_first: bool) -> date:
    """Return the date in a `match` of `_DATE`. Raise ValueError if it is not one."""
    first, delimiter, second, third = match.groups()
    has_month_name = first.isalpha() or second.isalpha()
    if first.isdecimal() and len(first) == 4:
        year, month, day = first, second, third
    elif first.isalpha() or not (has_month_name or day_first):
        month, day, year = first, second, third
    else:
        day, month, year = first, second, third
    is_version = len(year) < 4 and delimiter != "/" and len(first + second) < 4
    if len(year) == 1 or (not has_month_name and (is_version or delimiter == " ")):
        raise ValueError(f"{match[0]!r} is a version or a list of numbers")
    if month.isalpha():
        month = str([name.startswith(month) for name in _MONTHS].index(True) + 1)
    century = 0
    if len(year) != 4:
        century = 1900 if int(year) >= _CENTURY_PIVOT else 2000
    return date(century + int(year), int(month), int(day))


def parse_list(text: str) -> list[str] | None:
    """Return the entries of `text` if it is a list as Python, NumPy, JSON or PostgreSQL print."""
    if text[:1] + text[-1:] not in ("[]", "{}") or _DICT_START.match(text):
        return None
    entries = (
        single_quoted or double_quoted or unquoted.strip()
        for single_quoted, double_quoted, unquoted in _LIST_ENTRY.findall(text[1:-1])
    )
    return [_decode_escapes(entry) if "\\" in entry else entry for entry in entries]


def _decode_escapes(text: str) -> str:
    """Decode the backslash escapes in `text`, and combine JSON's surrogate pairs."""
    decoded = text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def split_vector(text: str) -> list[str]:
    """Split `text` such as `[1, 2]`, `1 2`, `{1,2}` or `tensor([1., 2.])` into its values."""
    if "(" in text:
        text = _REPR_WRAPPER.sub(" ", text)
    return text.translate(_DELIMITERS_TO_SPACES).split()


def escape_formula(text: str) -> str:
    """Return `text` as a CSV cell that a spreadsheet does not evaluate as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text


def unescape_formula(text: str) -> str:
    """Remove from `text` the apostrophe that `escape_formula` adds."""
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text
