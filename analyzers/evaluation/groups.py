"""Figures by a further column of the labels, such as scanner, sex or age."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from analyzers.evaluation.cohort import Cohort, Counts, Flags
from analyzers.evaluation.figures import Decisions, Estimate, auc, decisions

MOST_GROUPS = 12
EMPTY, OTHERS = "(empty)", "(others)"

_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d+)?([eE][-+]?\d\d?)?")


@dataclass(frozen=True)
class Group:
    name: str
    patients: Counts
    auc: Estimate | None  # None with one class
    decisions: Decisions | None


def figures_by(values: Sequence[str], cohort: Cohort, cutoff: float | None, judged: Flags) -> list[Group]:
    """Return each group's figures. Those at the cut-off come from its `judged` cases alone."""
    return [
        Group(
            name,
            cohort.where(members).patient_counts,
            auc(cohort.where(members)),
            None if cutoff is None else decisions(cohort.where(members & judged), cutoff),
        )
        for name, members in grouped(values).items()
    ]


def grouped(values: Sequence[str]) -> dict[str, Flags]:
    """Group cases by their value in any letter case, or by quartile where the values are many numbers."""
    given = set(values) - {""}
    is_measure = len(given) > MOST_GROUPS and sum(map(_is_number, values)) > 0.8 * sum(map(bool, values))
    groups = _by_quartile(values) if is_measure else _by_value(values)
    empty = np.array([not value for value in values])
    for name, members in {OTHERS: ~np.any([empty, *groups.values()], axis=0), EMPTY: empty}.items():
        groups[name] = members | groups.get(name, False)
    return {name: members for name, members in groups.items() if members.any()}


def _by_value(values: Sequence[str]) -> dict[str, Flags]:
    keys = np.array([repr(_number(value)) if _is_number(value) else value.casefold() for value in values])
    commonest = [key for key, _ in Counter(sorted(filter(None, keys))).most_common(MOST_GROUPS)]
    commonest.sort(key=lambda key: (_number(key) if _is_number(key) else np.inf, key))
    return {values[int(np.argmax(keys == key))]: keys == key for key in commonest}


def _by_quartile(values: Sequence[str]) -> dict[str, Flags]:
    numbers = np.array([_number(value) if _is_number(value) else np.nan for value in values])
    edges = [-np.inf, *np.nanquantile(numbers, [0.25, 0.5, 0.75]), np.inf]
    quarters = [(low < numbers) & (numbers <= high) for low, high in pairwise(edges)]
    return {f"{numbers[q].min():.15g} to {numbers[q].max():.15g}": q for q in quarters if q.any()}


def _is_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value))


def _number(value: str) -> float:
    return float(value.replace(",", "."))
