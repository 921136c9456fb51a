"""Lung volume and density from one chest CT, where a study has no fit pair."""

from analyzers.dicom.correction_tags import standard_tags
from analyzers.dicom.instances import Instance
from analyzers.dicom.stacks import is_axial_ct
from analyzers.product import VERSION
from analyzers.protocol import Case
from analyzers.results import LUNG_WINDOW_HU, Result


class LungDensity:
    name = "lung_density"
    version = VERSION
    takes = "a chest CT without a fit expiration"
    gives = "lung volumes and density (LAA-950, Perc15)"
    series_needed = 1
    fallback_for: str | None = "copd_prm"
    tasks: tuple[str, ...] = ("copd_ct", "emphysema_ct")
    quick = False
    window_hu = LUNG_WINDOW_HU
    correction_tags = staticmethod(standard_tags)

    def accepts(self, instance: Instance) -> bool:
        # A SEG that arrives late may hold the lobes, so it must start a new analysis. `copd_prm` does not
        # accept it, because the node would then count it as the second of the two series that it needs.
        return is_axial_ct(instance) or instance.modality == "SEG"

    def run(self, case: Case) -> list[Result]:
        from analyzers.ct.single_analysis import analyze_density

        return [analyze_density(self, case)]
