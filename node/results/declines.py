"""Which of a study's declines people are shown.

An analyzer's decline is superseded once a fallback has answered. If the fallback gave figures, its notes
say what was withheld. If it declined too, its reason is the one to act on, as it needs least of the images.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from analyzers.results import Status


class Answer(NamedTuple):
    analyzer: str
    family: str
    status: Status


def superseded(answers: Sequence[Answer]) -> Iterator[bool]:
    """Say of each answer of one analysis, in the order that they ran, whether it is a superseded decline."""
    for place, answer in enumerate(answers):
        yield answer.status == Status.DECLINED and any(
            other_place > place or other.status != Status.DECLINED
            for other_place, other in enumerate(answers)
            if other.family == answer.family and other.analyzer != answer.analyzer
        )
