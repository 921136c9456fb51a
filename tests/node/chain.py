"""Three quick analyzers in a chain of fallbacks, which decline as the CT analyzers do."""

from dataclasses import replace

from analyzers.dicom.stacks import find_stacks
from analyzers.errors import UnfitInputError
from tests.node import tiny

NO_EXPIRATION, KERNELS_DIFFER = "There is no expiration.", "The kernels differ."
CONTRAST, CUT = "The scan is enhanced.", "The lungs are cut."


class Pair(tiny.TinyPair):
    """A SeriesDescription says what is wrong with a series. Beside a "fuller" one, no other gets density."""

    name, unfit = "pair", (("cut", CUT), ("enhanced", CONTRAST))

    def run(self, case):
        stacks, _ = find_stacks(case.study)
        if len(stacks) < self.series_needed:
            raise UnfitInputError(NO_EXPIRATION)
        whys = {
            stack.source.uid: why for word, why in self.unfit for stack in stacks if word in stack.description
        }
        if len(self.unfit) > 1 and any("fuller" in stack.description for stack in stacks):
            raise UnfitInputError(CONTRAST)
        fit = [stack for stack in stacks if stack.source.uid not in whys]
        if len(fit) < self.series_needed:
            raise UnfitInputError(next(iter(whys.values())))
        if len({stack.kernel for stack in fit[: self.series_needed]}) > 1:
            raise UnfitInputError(KERNELS_DIFFER)
        images = tuple(image for image in case.study.instances if image.series_uid not in whys)
        (result,) = super().run(replace(case, study=replace(case.study, instances=images)))
        notes = tuple(f"Withheld: {earlier.reason}" for earlier in case.results[-1:])
        parameters = (f"Emphysema is at or below {case.options.thresholds.emphysema_hu} HU",)
        return [replace(result, findings=replace(result.findings, notes=notes, parameters=parameters))]


class Density(Pair):
    name, fallback_for, series_needed = "density", "pair", 1


class Volumes(Pair):
    """Its name sorts before that of the analyzer above it."""

    name, fallback_for, series_needed, unfit = "any_volumes", "density", 1, (("cut", CUT),)
    takes = "any tiny series"


CHAIN = (Pair(), Density(), Volumes())
