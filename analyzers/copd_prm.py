"""Parametric response mapping of an inspiratory and an expiratory chest CT."""

from analyzers.dicom.correction_tags import standard_tags
from analyzers.dicom.instances import Instance
from analyzers.dicom.stacks import is_axial_ct
from analyzers.product import VERSION
from analyzers.protocol import Case
from analyzers.results import LUNG_WINDOW_HU, Result


class CopdPrm:
    name = "copd_prm"
    version = VERSION
    takes = "an inspiratory and an expiratory chest CT"
    gives = "a parametric response map, with lung volumes and density"
    series_needed = 2
    fallback_for: str | None = None
    tasks = ("copd", "copd_ct", "emphysema_ct")
    quick = False
    window_hu = LUNG_WINDOW_HU
    correction_tags = staticmethod(standard_tags)

    def accepts(self, instance: Instance) -> bool:
        return is_axial_ct(instance)

    def run(self, case: Case) -> list[Result]:
        from analyzers.ct.pair_analysis import analyze_pair

        return [analyze_pair(self, case)]
