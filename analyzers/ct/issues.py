"""Something about a scan or a pair that weakens a figure, or rules it out."""

from dataclasses import dataclass
from enum import IntEnum


class Severity(IntEnum):
    NOTE = 0  # something that was done to the scan
    WARNING = 1
    LIMIT = 2  # withholds the figure, unless forced
    DEFECT = 3  # always withholds it


@dataclass(frozen=True)
class ScanIssue:
    """Every fault bears on density and the response map. Some bear on volumes too."""

    gravity: Severity
    finding: str  # a clause that also reads as a caveat: "slices are 6 mm thick, which hides emphysema"
    remedy: str = ""  # a sentence that says what to change
    affects_volume: bool = False
    doubts_breath: bool = False  # whether it says that the scan may be no full inspiration
    in_summary: bool = True  # whether the sentence to paste must carry it
    series: str = ""  # the label of the series, unless it is about the patient or a pair

    @property
    def caveat(self) -> str:
        """The finding alone, for a figure that is given in spite of it."""
        text = f"in {self.series}, {self.finding}" if self.series else self.finding
        return f"{text[0].upper()}{text[1:]}."

    @property
    def sentence(self) -> str:
        return f"{self.caveat} {self.remedy}".rstrip()
