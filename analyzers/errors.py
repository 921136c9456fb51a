"""Errors about an analyzer's input. Their messages are for a radiographer, and give no patient details."""

from collections.abc import Mapping


class UnfitInputError(Exception):
    """The analyzer takes this kind of input, but it would give wrong numbers. The result is declined."""

    def __init__(self, reason: str, passed_over: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.passed_over = passed_over or {}  # by series UID: why the series was not used


class NotApplicableError(Exception):
    """The study has no images for the analyzer, such as a head CT for a lung analyzer. There is no result."""
