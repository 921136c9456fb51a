"""Why input gets no numbers. Messages are for a radiographer, and hold no patient details."""

from collections.abc import Mapping


class UnfitInputError(Exception):
    """The input is an analyzer's kind, but would give wrong numbers: the result is declined."""

    def __init__(self, reason: str, passed_over: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.passed_over = passed_over or {}


class NotApplicableError(Exception):
    """The study holds nothing for an analyzer, as with a head CT: there is no result."""
