"""Problems with a scan or a pair of scans that weaken a figure or rule it out, and notes on corrections."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum


class Severity(IntEnum):
    NOTE = 0  # reports something that was done to the scan
    WARNING = 1  # the figure is given, with a warning
    LIMIT = 2  # the figure is withheld, unless the analysis is forced
    DEFECT = 3  # the figure is always withheld


@dataclass(frozen=True)
class ScanIssue:
    """Every issue affects the density figures and the response map. Some affect lung volumes too."""

    severity: Severity
    problem: str  # a clause that can stand in the summary: "slices are 6 mm thick, which hides emphysema"
    advice: str = ""  # whole sentences, usually on what to change
    affects_volume: bool = False
    doubts_breath: bool = False  # the scan may not be a full inspiration
    is_contrast: bool = False
    in_summary: bool = True  # the summary lists it as a caveat
    series: str = ""  # the label of the series that it applies to, if any

    @property
    def caveat(self) -> str:
        """The problem as a sentence, without the advice."""
        text = f"in {self.series}, {self.problem}" if self.series else self.problem
        return f"{text[0].upper()}{text[1:]}."

    @property
    def message(self) -> str:
        return f"{self.caveat} {self.advice}".rstrip()


def most_severe_first(issues: Iterable[ScanIssue]) -> list[ScanIssue]:
    return sorted(issues, key=lambda issue: -issue.severity)


def messages(issues: Iterable[ScanIssue], severity: Severity) -> list[str]:
    return [issue.message for issue in issues if issue.severity is severity]
