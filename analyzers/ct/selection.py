"""Choosing the pair, or the one inspiration, from a study's chest scans. Volume tells the phases apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from analyzers.ct.breath import denser_quarter_hu, says_expiration, says_inspiration, sign_of_expiration
from analyzers.ct.fitness import ROUNDING, THICK_MM, THICKEST_MM, is_spaced, slice_mm
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScan, ChestScans
from analyzers.errors import UnfitInputError

SAME_BREATH_PCT, LEAST_CHANGE_PCT, GOOD_CHANGE_PCT = 3, 10, 25
# Below the study's fullest lungs: a scan is second best, and then it is no inspiration at all.
SHALLOWER_PCT, EXHALED_PCT = 6, 15
DEEPER_BREATH_HU = 40
SAMPLED_FROM_MM = 8
NO_SECOND_PHASE = "The study has no inspiratory and expiratory pair."
_POSTURES = {"S": "supine", "P": "prone", "DL": "on the left side", "DR": "on the right side"}


@dataclass(frozen=True)
class ScanChoice:
    scans: Mapping[str, ChestScan]  # by role
    passed_over: Mapping[str, str]
    faults: Sequence[ScanIssue]  # none of which stands in the way

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(fault.sentence for fault in self.faults if fault.gravity is Severity.WARNING)

    @property
    def lifted_limits(self) -> tuple[str, ...]:
        return tuple(fault.caveat for fault in self.faults if fault.gravity is Severity.LIMIT)


@dataclass(frozen=True)
class _Candidate:
    scans: Mapping[str, ChestScan]
    faults: Sequence[ScanIssue]


def choose_pair(found: ChestScans, *, force: bool) -> ScanChoice:
    candidates = [
        _Candidate(
            {INSPIRATION: full, EXPIRATION: empty},
            [*full.faults, *empty.faults, *_pair_faults(full, empty), *_depth_faults(full, found.scans)],
        )
        for full, empty in permutations(found.scans, 2)
        if full.role == INSPIRATION or (full.role is None and change_pct(full, empty) >= SAME_BREATH_PCT)
    ]
    if not candidates:
        raise UnfitInputError(_why_no_pair(found), found.passed_over)
    return _choose(candidates, found, force)


def choose_inspiration(found: ChestScans, *, force: bool) -> ScanChoice:
    return _choose(_inspirations(found), found, force)


def choose_for_volumes(found: ChestScans, *, force: bool) -> tuple[ScanChoice, list[ScanIssue]]:
    """Return the fullest whole scan, and the faults that rule out its density figures."""
    candidates = _inspirations(found)
    choice = _choose(
        [replace(each, faults=[f for f in each.faults if f.affects_volume]) for each in candidates],
        found,
        force,
    )
    faults = next(each.faults for each in candidates if each.scans == choice.scans)
    scan = choice.scans[INSPIRATION]
    if found.unreadable and (
        sign_of_expiration(scan.lungs, scan.stack.description) or says_expiration(scan.stack.description)
    ):
        raise UnfitInputError(found.unreadable[0], choice.passed_over)  # that may be the inspiration
    against_density = [f for f in faults if f.gravity >= Severity.LIMIT and not f.affects_volume]
    # What a reader must act on: a defect, and the series that may be the true inspiration.
    warnings = [fault for fault in against_density if fault.gravity is Severity.DEFECT]
    if any(fault.doubts_breath for fault in against_density):
        others = (fault for other in found.scans if other is not scan for fault in other.faults[:1])
        warnings += [fault for fault in others if fault.affects_volume and fault.gravity >= Severity.LIMIT]
    shown = [replace(fault, gravity=Severity.WARNING, in_summary=False) for fault in warnings]
    return replace(choice, faults=[*shown, *choice.faults]), against_density


def _inspirations(found: ChestScans) -> list[_Candidate]:
    candidates = [
        _Candidate({INSPIRATION: scan}, [*scan.faults, *_breath_faults(scan, found)])
        for scan in found.scans
        if scan.role != EXPIRATION and not _is_exhaled(scan, found.scans)
    ]
    if not candidates:
        raise UnfitInputError(
            " ".join([*found.unreadable, "There is no inspiratory series."]), found.passed_over
        )
    return candidates


def change_pct(full: ChestScan, empty: ChestScan) -> float:
    return 100 * (1 - empty.lungs.volume_l / full.lungs.volume_l)


def is_known_inspiration(scan: ChestScan, scans: Sequence[ChestScan]) -> bool:
    """Whether the study holds a whole scan of clearly smaller lungs."""
    return any(other.is_whole and change_pct(scan, other) >= GOOD_CHANGE_PCT for other in scans)


def may_hold_a_pair(found: ChestScans) -> bool:
    """Whether a reader would expect a response map, and so needs to know why there is none."""
    # Very thick slices alone change the volume by a few percent.
    least_pct = (
        LEAST_CHANGE_PCT
        if any(slice_mm(scan.stack) > THICKEST_MM for scan in found.scans)
        else SAME_BREATH_PCT
    )
    return bool(found.unreadable) or any(
        change_pct(*pair) >= least_pct for pair in permutations(found.scans, 2)
    )


def _fullest(scan: ChestScan, scans: Sequence[ChestScan]) -> ChestScan:
    return max((other for other in scans if other.posture == scan.posture), key=lambda s: s.lungs.volume_l)


def _is_exhaled(scan: ChestScan, scans: Sequence[ChestScan]) -> bool:
    """Judge against every scan, fit or not and in any position, unless a researcher has named this one."""
    return scan.role is None and any(change_pct(other, scan) >= EXHALED_PCT for other in scans)


def _why_no_pair(found: ChestScans) -> str:
    if found.unreadable:
        return " ".join(found.unreadable[:2])
    if defects := [f.sentence for scan in found.scans for f in scan.faults if f.gravity is Severity.DEFECT]:
        return defects[0]
    if len(found.scans) == 1:
        return NO_SECOND_PHASE
    return f"{NO_SECOND_PHASE} All of its chest series show the same lung volume."


def _pair_faults(full: ChestScan, empty: ChestScan) -> Iterator[ScanIssue]:
    both = f"{full.stack.source.label} and {empty.stack.source.label}"
    if full.posture and empty.posture and full.posture != empty.posture:
        postures = " and ".join(_POSTURES.get(scan.posture, scan.posture) for scan in (full, empty))
        yield ScanIssue(
            Severity.DEFECT, f"the patient lay {postures}", "The position must be the same.", series=both
        )
    same_kernel = "Reconstruct both with the same soft kernel."
    if full.kernel and empty.kernel and full.kernel != empty.kernel:
        kernels = f"the kernels differ ({full.kernel}, {empty.kernel}), which shifts the class percentages"
        yield ScanIssue(Severity.LIMIT, kernels, same_kernel, series=both)
    elif not (full.kernel and empty.kernel) and full.texture.is_sharp != empty.texture.is_sharp:
        kernels = "of the two kernels one is sharp and one soft, which shifts the class percentages"
        yield ScanIssue(Severity.LIMIT, kernels, same_kernel, series=both)
    for scan in (full, empty):
        if is_spaced(scan.stack) and slice_mm(scan.stack) >= SAMPLED_FROM_MM:
            spaced = f"slices lie {slice_mm(scan.stack):.3g} mm apart, which is too far for a response map"
            yield ScanIssue(Severity.DEFECT, spaced, series=scan.stack.source.label)
    yield from _effort_faults(change_pct(full, empty))


def _effort_faults(fall_pct: float) -> Iterator[ScanIssue]:
    weak = (
        f"lung volume falls by only {fall_pct:.0f} % on expiration, and a poor effort looks like air trapping"
    )
    if fall_pct < 0:
        yield ScanIssue(
            Severity.DEFECT, "the lungs are larger in the series named as the expiration", "Swap the two."
        )
    elif fall_pct < LEAST_CHANGE_PCT:
        gravity = Severity.DEFECT if fall_pct < SAME_BREATH_PCT else Severity.LIMIT
        yield ScanIssue(gravity, weak, f"A fall of {LEAST_CHANGE_PCT} % is needed.")
    elif fall_pct < GOOD_CHANGE_PCT:
        yield ScanIssue(Severity.WARNING, weak)


def _depth_faults(scan: ChestScan, scans: Sequence[ChestScan]) -> Iterator[ScanIssue]:
    """Of a scan that is known to be fuller than another."""
    label = scan.stack.source.label
    if _is_exhaled(scan, scans):
        smaller = "the lungs are far smaller than in another series"
        yield ScanIssue(Severity.LIMIT, smaller, doubts_breath=True, series=label)
    elif sign := sign_of_expiration(scan.lungs, scan.stack.description):
        yield ScanIssue(Severity.WARNING, f"the inspiration may be shallow ({sign})", series=label)


def _breath_faults(scan: ChestScan, found: ChestScans) -> Iterator[ScanIssue]:
    if is_known_inspiration(scan, found.scans):
        yield from _depth_faults(scan, found.scans)
    elif sign := sign_of_expiration(scan.lungs, scan.stack.description) or _doubt(scan, found):
        yield ScanIssue(
            Severity.LIMIT,
            f"the breath may not be a full inspiration ({sign})",
            "Lung density depends on the depth of the breath.",
            doubts_breath=True,
            series=scan.stack.source.label,
        )


def _doubt(scan: ChestScan, found: ChestScans) -> str | None:
    """Obstructed lungs may look inspiratory on expiration, so the rest of the study counts too."""
    if scan.role or says_inspiration(scan.stack.description):
        return None
    if says_expiration(scan.stack.description):
        return "its description says expiration"
    if found.unreadable:
        return "the inspiration may be the series that cannot be read"
    partial = [other for other in found.scans if not other.is_whole]
    if any(
        denser_quarter_hu(other.lungs) < denser_quarter_hu(scan.lungs) - DEEPER_BREATH_HU for other in partial
    ):
        return "an incomplete series shows darker lungs"
    return None


def _choose(candidates: Sequence[_Candidate], found: ChestScans, force: bool) -> ScanChoice:
    best = min(candidates, key=lambda candidate: _rank(candidate, found.scans))
    faults = list(dict.fromkeys(best.faults))
    passed_over = found.passed_over | {
        scan.stack.source.uid: _why_not(scan, best) for scan in found.scans if scan not in best.scans.values()
    }
    for scan in best.scans.values():
        passed_over.pop(scan.stack.source.uid, None)  # another part of its series may have been passed over
    defects, limits = (
        [f.sentence for f in faults if f.gravity is g] for g in (Severity.DEFECT, Severity.LIMIT)
    )
    if reasons := defects[:1] or ([] if force else limits):
        raise UnfitInputError(" ".join(reasons), passed_over)
    return ScanChoice(best.scans, passed_over, faults)


def _rank(candidate: _Candidate, scans: Sequence[ChestScan]) -> tuple[float, ...]:
    """Lower is better, and earlier terms weigh more."""
    chosen = list(candidate.scans.values())
    full, last = chosen[0], chosen[-1]
    gravities = [fault.gravity for fault in candidate.faults]
    same_kernel = [scan.texture.sharpness() for scan in scans if scan.kernel == full.kernel]
    return (
        gravities.count(Severity.DEFECT),
        gravities.count(Severity.LIMIT),
        not full.lungs.pleural_air_ml,  # a series that shows pleural air has it out of its volumes
        change_pct(_fullest(full, scans), full) >= SHALLOWER_PCT,
        full.posture not in ("S", ""),
        sum(not scan.stack.is_original for scan in chosen),
        full.texture.is_sharp,
        sum(slice_mm(scan.stack) > THICK_MM * ROUNDING for scan in chosen),
        min(same_kernel) if full.kernel else 0,
        round(sum(slice_mm(scan.stack) for scan in chosen), 1),
        last.lungs.volume_l / full.lungs.volume_l,
        -full.lungs.volume_l,
    )


def _why_not(scan: ChestScan, best: _Candidate) -> str:
    if scan.faults and scan.faults[0].gravity > Severity.WARNING:
        return scan.faults[0].sentence
    rival = min(best.scans.values(), key=lambda chosen: abs(change_pct(chosen, scan)))
    label = rival.stack.source.label
    if scan.posture != rival.posture:
        return f"The patient lay in another position than in {label}."
    if abs(change_pct(rival, scan)) >= LEAST_CHANGE_PCT:
        volumes = f"{scan.lungs.volume_l:.1f} L, against {rival.lungs.volume_l:.1f} L"
        return f"It shows another depth of breath: {volumes} in {label}."
    if rival.stack.is_original and not scan.stack.is_original:
        return f"It is derived, and {label} is an original reconstruction."
    if scan.kernel != rival.kernel and scan.texture.sharpness() > rival.texture.sharpness():
        return f"Its kernel is sharper than that of {label}."
    if slice_mm(scan.stack) > slice_mm(rival.stack) * ROUNDING:
        return f"Its slices are thicker than those of {label}."
    if scan.kernel != rival.kernel:
        return "The other phase has no series with its kernel."
    return f"It repeats {label}."
