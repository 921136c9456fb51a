"""Lung analysis of chest CT and radiographs.

    import parenchyma

    results = parenchyma.analyze("scans/")
    results.save("out/")

Start with `analyze`. Most of the other names are for writing an analyzer. Each name is imported when it is
first used, so `import parenchyma` is quick and does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from analyzers.ct.phases import prepare
    from analyzers.ct.scans import require_chest_scans
    from analyzers.ct.segments import LUNGS
    from analyzers.ct.selection import choose_inspiration
    from analyzers.dicom.instances import Instance
    from analyzers.dicom.stacks import is_axial_ct
    from analyzers.errors import NotApplicableError, UnfitInputError
    from analyzers.geometry import Volume
    from analyzers.lungs.parts import divide_into_thirds
    from analyzers.protocol import Analyzer, Case
    from analyzers.results import (
        Code,
        Findings,
        Histogram,
        HistogramAxis,
        LabelMap,
        Measure,
        Region,
        Result,
        Score,
        Segment,
        Status,
        Unit,
        VoxelMap,
    )
    from parenchyma.api import analyze
    from parenchyma.arguments import ArgumentError, NoStudyError
    from parenchyma.results import AnalysisResult, Results

    __version__: str

__all__ = [
    "LUNGS", "AnalysisResult", "Analyzer", "ArgumentError", "Case", "Code", "Findings", "Histogram",
    "HistogramAxis", "Instance", "LabelMap", "Measure", "NoStudyError", "NotApplicableError", "Region",
    "Result", "Results", "Score", "Segment", "Status", "UnfitInputError", "Unit", "Volume", "VoxelMap",
    "analyze", "choose_inspiration", "divide_into_thirds", "is_axial_ct", "prepare", "require_chest_scans",
]  # fmt: skip

# Searched in this order, so that only the names from the last four, which need torch, import it.
_MODULES = (
    "analyzers.errors", "analyzers.results", "analyzers.protocol", "analyzers.dicom.stacks",
    "analyzers.ct.segments", "parenchyma.arguments", "parenchyma.results", "parenchyma.api",
    "analyzers.lungs.parts", "analyzers.ct.scans", "analyzers.ct.selection", "analyzers.ct.phases",
)  # fmt: skip

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept misspelt names

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("analyzers.product").VERSION
        if name not in __all__:
            raise AttributeError(f"module 'parenchyma' has no attribute {name!r}")
        return next(getattr(each, name) for each in map(import_module, _MODULES) if hasattr(each, name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
