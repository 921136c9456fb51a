"""Lung volume and density from one chest CT, where a study has no fit pair."""

from analyzers.dicom.instances import Instance
from analyzers.dicom.stacks import is_axial_ct
from analyzers.product import VERSION
from analyzers.protocol import Case
from analyzers.results import Result


class LungDensity:
    name = "lung_density"
    version = VERSION
    takes = "a chest CT without a fit expiration"
    gives = "lung volumes and density (LAA-950, Perc15)"
    series_needed = 1
    fallback_for: str | None = "copd_prm"

    def accepts(self, instance: Instance) -> bool:
        # A late SEG may hold the lobes. It counts here, where it cannot pass for a second phase.
        return is_axial_ct(instance) or instance.modality == "SEG"

    def run(self, case: Case) -> list[Result]:
        from analyzers.ct.single_analysis import analyze_density

        return [analyze_density(self, case)]
