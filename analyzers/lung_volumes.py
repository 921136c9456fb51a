"""Lung volumes from any whole chest CT, where density figures would mislead."""

from analyzers.lung_density import LungDensity
from analyzers.protocol import Case
from analyzers.results import Result


class LungVolumes(LungDensity):
    """It accepts the same images as `lung_density`."""

    name = "lung_volumes"
    takes = "a chest CT that is unfit for density, such as one with contrast"
    gives = "lung volumes"
    fallback_for: str | None = "lung_density"
    tasks = ()

    def run(self, case: Case) -> list[Result]:
        from analyzers.ct.single_analysis import analyze_volumes

        return [analyze_volumes(self, case)]
