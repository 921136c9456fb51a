"""DICOM attribute matching (PS3.4 C.2.2.2), both in Python and as SQL clauses."""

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


class _Wildcard(FunctionElement[bool]):
    """Takes (text, GLOB pattern, text, LIKE pattern). SQLite needs GLOB, since its LIKE ignores case."""

    type = Boolean()
    inherit_cache = True


class _WildcardRegex(_Wildcard):
    """Takes a regular expression instead of the LIKE pattern."""

    inherit_cache = True


@compiles(_Wildcard, "sqlite")
def _compile_for_sqlite(element: _Wildcard, compiler: SQLCompiler, **options: Any) -> str:
    text, pattern, _, _ = element.clauses
    return f"({compiler.process(text, **options)} GLOB {compiler.process(pattern, **options)})"


@compiles(_Wildcard, "postgresql")
def _compile_for_postgresql(element: _Wildcard, compiler: SQLCompiler, **options: Any) -> str:
    _, _, text, pattern = element.clauses
    operator = "~" if isinstance(element, _WildcardRegex) else "LIKE"
    return f"({compiler.process(text, **options)} {operator} {compiler.process(pattern, **options)})"


def _glob(pattern: str) -> str:
    return pattern.replace("[", "[[]")


def _wildcard_clause(column: Column, pattern: str) -> Clause:
    if not re.search(r"[*?]", pattern):
        return column == pattern
    return _Wildcard(column, _glob(pattern), column, pattern.translate(_AS_LIKE)).as_comparison(1, 2)


def _caseless_clause(column: Column, pattern: str) -> Clause:
    """The databases' `lower` handles only ASCII, so the pattern lists both cases of each letter."""
    glob = "".join(_either_case(c) or _glob(c) for c in pattern)
    regex = "".join(_either_case(c) or _AS_REGEX.get(c) or re.escape(c) for c in pattern)
    return _WildcardRegex(column, glob, column, f"^{regex}$").as_comparison(1, 2)


def _either_case(character: str) -> str:
    lower, upper = character.lower(), character.upper()
    return f"[{lower}{character}{upper}]" if lower != upper else ""


@dataclass(frozen=True)
class WildcardMatch:
    """Matches any of the patterns, in which * and ? are the only wildcards."""

    patterns: tuple[str, ...]

    def matches(self, value: str) -> bool:
        return any(fnmatchcase(value, _glob(pattern)) for pattern in self.patterns)

    def clause(self, column: Column) -> Clause:
        return or_(*(_wildcard_clause(column, pattern) for pattern in self.patterns))


@dataclass(frozen=True)
class UidListMatch:
    uids: frozenset[str]

    def matches(self, value: str) -> bool:
        return value in self.uids

    def clause(self, column: Column) -> Clause:
        return column.in_(sorted(self.uids))


@dataclass(frozen=True)
class RangeMatch:
    """An inclusive range of dates (YYYYMMDD) or times (HHMMSS). Fractions of a second are ignored."""

    first: str
    last: str
    is_range: bool = True  # False for a single value, such as one hour

    def matches(self, value: str) -> bool:
        width = len(self.first)
        return bool(value) and self.first <= value.ljust(width, "0")[:width] <= self.last

    def clause(self, column: Column) -> Clause:
        if len(self.first) == len("YYYYMMDD"):
            return column.between(self.first, self.last)  # the bare column, so that its index is used
        return (column != "") & _full_time(column).between(self.first, self.last)

    def clause_with(self, times: "RangeMatch", date: Column, time: Column) -> Clause:
        """From the first time on the first day to the last time on the last (PS3.4 C.2.2.2.5)."""
        moment = date.concat(_full_time(time))
        return self.clause(date) & moment.between(self.first + times.first, self.last + times.last)


def _full_time(column: Column) -> Column:
    return func.substr(column.concat("000000"), 1, 6, type_=Text)


@dataclass(frozen=True)
class NameMatch:
    """Matches a person's name in any case, ignoring trailing carets and further component groups."""

    pattern: str

    def clause(self, column: Column) -> Clause:
        return or_(*(_caseless_clause(*variant) for variant in _name_variants(column, self.pattern)))

    def folded_clause(self, column: Column) -> Clause:
        """Return the clause for a case-folded column. The prefix test lets it use that column's index."""
        pattern = self.pattern.casefold()
        prefix = re.split(r"[*?]", pattern)[0].rstrip("^")
        variants = (_wildcard_clause(*variant) for variant in _name_variants(column, pattern))
        return _wildcard_clause(column, f"{prefix}*") & or_(*variants)


def _name_variants(column: Column, pattern: str) -> list[tuple[Column, str]]:
    bare = pattern.rstrip("^")
    return [(column, pattern), (func.rtrim(column, "^"), bare), (column, f"{bare}=*")]


@dataclass(frozen=True)
class NumberMatch:
    number: int

    def matches(self, value: str) -> bool:
        return bool(re.fullmatch(r"[+-]?[0-9]{1,12}", value)) and int(value) == self.number


Match = WildcardMatch | UidListMatch | RangeMatch | NameMatch | NumberMatch
