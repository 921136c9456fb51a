"""Registering a chosen pair, and judging whether the match can be trusted."""

from dataclasses import replace
from typing import NamedTuple

from analyzers.ct import measures
from analyzers.ct.faults import Fault, Gravity
from analyzers.ct.phases import Phase
from analyzers.ct.selection import Choice
from analyzers.devices import choose_device
from analyzers.errors import UnfitInputError
from analyzers.protocol import Case
from analyzers.registration.aligned import AlignedPair
from analyzers.registration.fitting import register
from analyzers.registration.levels import levels_for
from analyzers.registration.tissue import TissueImage
from analyzers.results import Measure

# Below its acceptable range, a vessel match first gets a warning. Two people's lungs reach about 0.35.
_LEAST_VESSEL_MATCH = replace(measures.VESSEL_MATCH, at_least=0.5)


class Alignment(NamedTuple):
    aligned: AlignedPair
    quality: dict[Measure, float]
    faults: list[Fault]


def align(inspiration: Phase, expiration: Phase, choice: Choice, case: Case) -> Alignment:
    with case.stage("register"):
        aligned = _register(inspiration, expiration, case.options.device)
        quality = {
            measures.LUNG_OVERLAP: aligned.lung_dice(),
            measures.VESSEL_MATCH: aligned.vessel_correlation(),
            measures.FOLDING: aligned.folded_pct(),
        }
    return Alignment(aligned, quality, _judge(quality, choice))


def _register(inspiration: Phase, expiration: Phase, device_name: str) -> AlignedPair:
    device = choose_device(device_name)
    fixed, moving = (TissueImage.of(phase.volume, phase.sides, device) for phase in (inspiration, expiration))
    levels = levels_for(inspiration.volume.grid, expiration.volume.grid)
    return AlignedPair.of(fixed, moving, register(fixed, moving, levels))


def _judge(quality: dict[Measure, float], choice: Choice) -> list[Fault]:
    """Return the warnings on a registration, or decline it."""
    for measure, value in quality.items():
        if limit := _broken_limit(
            _LEAST_VESSEL_MATCH if measure == measures.VESSEL_MATCH else measure, value
        ):
            raise UnfitInputError(
                f"The two phases could not be aligned: {measure.label.lower()} is {measure.format(value)}, "
                f"and must be {limit}. Check both for breathing motion, and that they show the same patient.",
                choice.passed_over,
            )
    if _broken_limit(measures.VESSEL_MATCH, correlation := quality[measures.VESSEL_MATCH]):
        fair = f"the vessels of the two phases match only fairly ({correlation:.2f})"
        return [Fault(Gravity.WARNING, fair, "Check for motion.")]
    return []


def _broken_limit(measure: Measure, value: float) -> str | None:
    if measure.at_least is not None and value < measure.at_least:
        return f"at least {measure.format(measure.at_least)}"
    if measure.at_most is not None and value > measure.at_most:
        return f"at most {measure.format(measure.at_most)}"
    return None
