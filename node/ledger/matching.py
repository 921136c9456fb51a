"""The kinds of attribute matching (PS3.4 C.2.2.2), as tests of a value and as SQL."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from sqlalchemy import Boolean, ColumnElement, SQLColumnExpression, Text, func, or_
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

Column = SQLColumnExpression[str]
Clause = ColumnElement[bool]

_AS_REGEX = {"*": ".*", "?": "."}
_AS_LIKE = str.maketrans({"*": "%", "?": "_", "%": "\\%", "_": "\\_", "\\": "\\\\"})


class _Fits(FunctionElement[bool]):
    """(text, GLOB pattern, text, LIKE pattern): SQLite's LIKE ignores case, and so uses no index."""

    type = Boolean()
    inherit_cache = True


class _FitsRegex(_Fits):
    """With a regular expression in the place of the LIKE pattern."""

    inherit_cache = True


@compiles(_Fits, "sqlite")
def _with_glob(fits: _Fits, compiler: SQLCompiler, **options: Any) -> str:
    text, pattern, _, _ = fits.clauses
    return f"({compiler.process(text, **options)} GLOB {compiler.process(pattern, **options)})"


@compiles(_Fits, "postgresql")
def _with_like(fits: _Fits, compiler: SQLCompiler, **options: Any) -> str:
    _, _, text, pattern = fits.clauses
    operator = "~" if isinstance(fits, _FitsRegex) else "LIKE"
    return f"({compiler.process(text, **options)} {operator} {compiler.process(pattern, **options)})"


def _glob(pattern: str) -> str:
    return pattern.replace("[", "[[]")


def _fits(column: Column, pattern: str) -> Clause:
    if not re.search(r"[*?]", pattern):
        return column == pattern
    return _Fits(column, _glob(pattern), column, pattern.translate(_AS_LIKE)).as_comparison(1, 2)


def _fits_in_any_case(column: Column, pattern: str) -> Clause:
    """The databases' `lower` knows only ASCII, so the pattern spells out both cases."""
    glob = "".join(_either_case(c) or _glob(c) for c in pattern)
    regex = "".join(_either_case(c) or _AS_REGEX.get(c) or re.escape(c) for c in pattern)
    return _FitsRegex(column, glob, column, f"^{regex}$").as_comparison(1, 2)


def _either_case(character: str) -> str:
    lower, upper = character.lower(), character.upper()
    return f"[{lower}{character}{upper}]" if lower != upper else ""


@dataclass(frozen=True)
class WildcardMatch:
    """Any of these, where only * and ? stand for other characters."""

    patterns: tuple[str, ...]

    def matches(self, value: str) -> bool:
        return any(fnmatchcase(value, _glob(pattern)) for pattern in self.patterns)

    def clause(self, column: Column) -> Clause:
        return or_(*(_fits(column, pattern) for pattern in self.patterns))


@dataclass(frozen=True)
class UidListMatch:
    uids: frozenset[str]

    def matches(self, value: str) -> bool:
        return value in self.uids

    def clause(self, column: Column) -> Clause:
        return column.in_(sorted(self.uids))


@dataclass(frozen=True)
class RangeMatch:
    """Dates or times, with both ends included and written in full. Fractions of a second are ignored."""

    first: str
    last: str
    is_range: bool = True  # or one value, such as an hour

    def matches(self, value: str) -> bool:
        width = len(self.first)
        return bool(value) and self.first <= value.ljust(width, "0")[:width] <= self.last

    def clause(self, column: Column) -> Clause:
        if len(self.first) == len("YYYYMMDD"):
            return column.between(self.first, self.last)  # as it is, for the index
        return (column != "") & _full_time(column).between(self.first, self.last)

    def clause_with(self, times: "RangeMatch", date: Column, time: Column) -> Clause:
        """From the first time on the first day to the last time on the last (PS3.4 C.2.2.2.5)."""
        moment = date.concat(_full_time(time))
        return self.clause(date) & moment.between(self.first + times.first, self.last + times.last)


def _full_time(column: Column) -> Column:
    return func.substr(column.concat("000000"), 1, 6, type_=Text)


@dataclass(frozen=True)
class NameMatch:
    """A person's name in any case, with or without empty components and other spellings at its end."""

    pattern: str

    def clause(self, column: Column) -> Clause:
        return or_(*(_fits_in_any_case(*form) for form in _forms(column, self.pattern)))

    def folded_clause(self, column: Column) -> Clause:
        """For a column of `str.casefold`, whose index finds the beginning of a name."""
        pattern = self.pattern.casefold()
        beginning = re.split(r"[*?]", pattern)[0].rstrip("^")
        return _fits(column, f"{beginning}*") & or_(*(_fits(*form) for form in _forms(column, pattern)))


def _forms(column: Column, pattern: str) -> list[tuple[Column, str]]:
    bare = pattern.rstrip("^")
    return [(column, pattern), (func.rtrim(column, "^"), bare), (column, f"{bare}=*")]


@dataclass(frozen=True)
class NumberMatch:
    number: int

    def matches(self, value: str) -> bool:
        return bool(re.fullmatch(r"[+-]?[0-9]{1,12}", value)) and int(value) == self.number


Match = WildcardMatch | UidListMatch | RangeMatch | NameMatch | NumberMatch
