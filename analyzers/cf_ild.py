"""A score for chronic fibrosing interstitial lung disease, from a frontal chest radiograph."""

from analyzers.dicom.correction_tags import standard_tags
from analyzers.dicom.instances import Instance
from analyzers.errors import NotApplicableError
from analyzers.models.store import chosen_model_folder
from analyzers.product import VERSION
from analyzers.protocol import Case
from analyzers.radiograph.tags import may_be_radiograph
from analyzers.results import Result


class CfIld:
    name = "cf_ild"
    version = VERSION
    takes = "an adult frontal chest radiograph"
    gives = "a CF-ILD score with Grad-CAM"
    series_needed = 1
    fallback_for: str | None = None
    tasks = ("cf_ild",)
    quick = True
    correction_tags = staticmethod(standard_tags)

    def accepts(self, instance: Instance) -> bool:
        return may_be_radiograph(instance)

    def run(self, case: Case) -> list[Result]:
        if not any(map(self.accepts, case.study.instances)):
            return []
        if (folder := chosen_model_folder(self.name, case.options.models)) is None:
            raise NotApplicableError("No model is chosen for the CF-ILD score.")
        from analyzers.radiograph.scoring import score_study

        return score_study(self, case, folder)
