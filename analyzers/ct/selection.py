"""Chooses the pair, or the one inspiration, among a study's chest scans. Lung volume shows the phase."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

from analyzers.ct.breath import says_expiration, says_inspiration, upper_quartile_hu
from analyzers.ct.fitness import MAX_SLICE_MM, SLICE_TOLERANCE, THIN_SLICE_MM, is_spaced, slice_mm
from analyzers.ct.issues import ScanIssue, Severity, messages
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScan, ChestScans
from analyzers.errors import UnfitInputError

# The fall in lung volume from inspiration to expiration.
SAME_BREATH_PCT, MIN_FALL_PCT, GOOD_FALL_PCT = 3, 10, 25
# This far below the study's largest lung volume, a scan is second choice, and then no inspiration at all.
SHALLOW_PCT, EXHALED_PCT = 6, 15
DEEPER_BREATH_HU = 40
MAX_PRM_SPACING_MM = 8
POOR_EFFORT = "a weak breath out can look like air trapping"
_POSTURES = {"S": "supine", "P": "prone", "DL": "on the left side", "DR": "on the right side"}


@dataclass(frozen=True)
class ScanChoice:
    """The scans for one analysis. Once chosen, they have no defect, and limits only if they were forced."""

    scans: Mapping[str, ChestScan]  # by role
    issues: Sequence[ScanIssue]
    passed_over: Mapping[str, str] = field(default_factory=dict)  # series UID: why it is not used

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(messages(self.issues, Severity.WARNING))

    @property
    def lifted_limits(self) -> tuple[str, ...]:
        return tuple(issue.caveat for issue in self.issues if issue.severity is Severity.LIMIT)


def choose_pair(found: ChestScans, *, force: bool) -> ScanChoice:
    candidates = [
        ScanChoice(
            {INSPIRATION: inhaled, EXPIRATION: exhaled},
            [
                *inhaled.issues,
                *exhaled.issues,
                *_pair_issues(inhaled, exhaled),
                *_depth_issues(inhaled, found),
            ],
        )
        for inhaled, exhaled in permutations(found.scans, 2)
        if inhaled.role == INSPIRATION
        or (not inhaled.role and _fall_pct(inhaled, exhaled) >= SAME_BREATH_PCT)
    ]
    if not candidates:
        raise UnfitInputError(_why_no_pair(found), found.passed_over)
    return _choose(candidates, found, force)


def choose_inspiration(found: ChestScans, *, force: bool) -> ScanChoice:
    """Return the best inspiration for measuring density, or raise UnfitInputError if none is fit."""
    return _choose(_inspirations(found), found, force)


def choose_for_volumes(found: ChestScans, *, force: bool) -> tuple[ScanChoice, list[ScanIssue]]:
    """Return the best scan for measuring volumes, and the issues that rule out its density figures."""
    candidates = _inspirations(found)
    for_volumes = [replace(each, issues=[i for i in each.issues if i.affects_volume]) for each in candidates]
    choice = _choose(for_volumes, found, force)
    issues = next(each.issues for each in candidates if each.scans == choice.scans)
    return choice, [
        issue for issue in issues if issue.severity >= Severity.LIMIT and not issue.affects_volume
    ]


def is_known_inspiration(scan: ChestScan, found: ChestScans) -> bool:
    """Whether the study also has a complete scan in which the lungs are clearly smaller."""
    return any(other.is_complete and _fall_pct(scan, other) >= GOOD_FALL_PCT for other in found.scans)


def may_have_a_pair(found: ChestScans) -> bool:
    """Whether a reader would expect a response map, and so needs to know why there is none."""
    # Very thick slices alone change the volume by a few percent.
    has_thick_slices = any(slice_mm(scan.stack) > MAX_SLICE_MM for scan in found.scans)
    min_pct = MIN_FALL_PCT if has_thick_slices else SAME_BREATH_PCT
    return bool(found.unusable) or any(_fall_pct(*pair) >= min_pct for pair in permutations(found.scans, 2))


def _fall_pct(before: ChestScan, after: ChestScan) -> float:
    return 100 * (1 - after.lungs.volume_l / before.lungs.volume_l)


def _is_exhaled(scan: ChestScan, found: ChestScans) -> bool:
    """Compare with every scan, fit or not and in any posture, unless the user named this one's phase."""
    return scan.role is None and any(_fall_pct(other, scan) >= EXHALED_PCT for other in found.scans)


def _inspirations(found: ChestScans) -> list[ScanChoice]:
    scans = [scan for scan in found.scans if scan.role != EXPIRATION and not _is_exhaled(scan, found)]
    if not scans:
        reason = " ".join([*found.unusable, "The study has no inspiratory series."])
        raise UnfitInputError(reason, found.passed_over)
    return [ScanChoice({INSPIRATION: scan}, [*scan.issues, *_breath_issues(scan, found)]) for scan in scans]


def _why_no_pair(found: ChestScans) -> str:
    defects = messages((issue for scan in found.scans for issue in scan.issues), Severity.DEFECT)
    if reasons := found.unusable[:2] or defects[:1]:
        return " ".join(reasons)
    no_pair = "The study has no inspiratory and expiratory pair."
    return no_pair if len(found.scans) == 1 else f"{no_pair} All its chest series show the same lung volume."


def _pair_issues(inhaled: ChestScan, exhaled: ChestScan) -> Iterator[ScanIssue]:
    both = f"{inhaled.stack.source.label} and {exhaled.stack.source.label}"
    if inhaled.posture and exhaled.posture and inhaled.posture != exhaled.posture:
        postures = " and ".join(_POSTURES.get(scan.posture, scan.posture) for scan in (inhaled, exhaled))
        advice = "Both phases must be scanned in the same position."
        yield ScanIssue(Severity.DEFECT, f"the patient lay {postures} respectively", advice, series=both)
    if inhaled.kernel and exhaled.kernel:
        kernels_differ, how = inhaled.kernel != exhaled.kernel, f"{inhaled.kernel}, {exhaled.kernel}"
    else:
        kernels_differ, how = (
            inhaled.texture.is_sharp != exhaled.texture.is_sharp,
            "one is sharp and one soft",
        )
    if kernels_differ:
        kernels = f"the reconstruction kernels differ ({how}), which biases the response map"
        yield ScanIssue(Severity.LIMIT, kernels, "Reconstruct both with the same soft kernel.", series=both)
    for stack in (inhaled.stack, exhaled.stack):
        if is_spaced(stack) and slice_mm(stack) >= MAX_PRM_SPACING_MM:
            spaced = f"slices lie {slice_mm(stack):.3g} mm apart, which is too far for a response map"
            yield ScanIssue(Severity.DEFECT, spaced, series=stack.source.label)
    yield from _effort_issues(_fall_pct(inhaled, exhaled))


def _effort_issues(fall_pct: float) -> Iterator[ScanIssue]:
    weak = f"lung volume falls by only {fall_pct:.0f} % on expiration, and {POOR_EFFORT}"
    if fall_pct < 0:
        swapped = "the lungs are larger in the series given as the expiration than in the inspiration"
        yield ScanIssue(Severity.DEFECT, swapped, "Swap the two series.")
    elif fall_pct < MIN_FALL_PCT:
        severity = Severity.DEFECT if fall_pct < SAME_BREATH_PCT else Severity.LIMIT
        yield ScanIssue(severity, weak, f"A response map needs a fall of at least {MIN_FALL_PCT} %.")
    elif fall_pct < GOOD_FALL_PCT:
        yield ScanIssue(Severity.WARNING, weak)


def _depth_issues(scan: ChestScan, found: ChestScans) -> Iterator[ScanIssue]:
    """Check the breath of a scan whose lungs are known to be larger than in another scan."""
    label = scan.stack.source.label
    if _is_exhaled(scan, found):
        smaller = "the lungs are much smaller than in another series, so this is not a full inspiration"
        yield ScanIssue(Severity.LIMIT, smaller, doubts_breath=True, series=label)
    elif sign := scan.expiration_sign:
        yield ScanIssue(Severity.WARNING, f"the inspiration may be shallow ({sign})", series=label)


def _breath_issues(scan: ChestScan, found: ChestScans) -> Iterator[ScanIssue]:
    if is_known_inspiration(scan, found):
        yield from _depth_issues(scan, found)
    elif sign := scan.expiration_sign or _indirect_sign_of_expiration(scan, found):
        doubt = f"the breath may not be a full inspiration ({sign})"
        advice = "Measuring lung density needs a scan at full inspiration."
        yield ScanIssue(Severity.LIMIT, doubt, advice, doubts_breath=True, series=scan.stack.source.label)


def _indirect_sign_of_expiration(scan: ChestScan, found: ChestScans) -> str | None:
    """Obstructed lungs can look inspiratory on expiration, so the description and other series count too."""
    if scan.role or says_inspiration(scan.stack.description):
        return None
    if says_expiration(scan.stack.description):
        return "the series description says expiration"
    if found.unusable:
        return "another series cannot be read, and may be the inspiration"
    incomplete_hu = [upper_quartile_hu(other.lungs) for other in found.scans if not other.is_complete]
    if incomplete_hu and min(incomplete_hu) < upper_quartile_hu(scan.lungs) - DEEPER_BREATH_HU:
        return "the lungs are less dense in another, incomplete series"
    return None


def _choose(candidates: Sequence[ScanChoice], found: ChestScans, force: bool) -> ScanChoice:
    best = min(candidates, key=lambda candidate: _rank(candidate, found.scans))
    issues, chosen = list(dict.fromkeys(best.issues)), list(best.scans.values())
    passed_over = found.passed_over | {
        scan.stack.source.uid: _why_not_chosen(scan, chosen) for scan in found.scans if scan not in chosen
    }
    for scan in chosen:
        passed_over.pop(scan.stack.source.uid, None)  # another stack of its series may have been passed over
    if reasons := messages(issues, Severity.DEFECT)[:1] or (
        [] if force else messages(issues, Severity.LIMIT)
    ):
        raise UnfitInputError(" ".join(reasons), passed_over)
    return ScanChoice(best.scans, issues, passed_over)


def _rank(candidate: ScanChoice, scans: Sequence[ChestScan]) -> tuple[float, ...]:
    """Return the sort key that puts the best candidate first."""
    chosen = list(candidate.scans.values())
    inhaled, severities = chosen[0], [issue.severity for issue in candidate.issues]
    same_kernel = [scan.texture.sharpness() for scan in scans if scan.kernel == inhaled.kernel]
    return (
        severities.count(Severity.DEFECT),
        severities.count(Severity.LIMIT),
        not inhaled.lungs.pleural_air_ml,  # only a series that shows pleural air leaves it out of its volumes
        any(_fall_pct(scan, inhaled) >= SHALLOW_PCT for scan in scans if scan.posture == inhaled.posture),
        inhaled.posture not in ("S", ""),
        sum(not scan.stack.is_original for scan in chosen),
        inhaled.texture.is_sharp,
        sum(slice_mm(scan.stack) > THIN_SLICE_MM * SLICE_TOLERANCE for scan in chosen),
        min(same_kernel) if inhaled.kernel else 0,
        round(sum(slice_mm(scan.stack) for scan in chosen), 1),
        chosen[-1].lungs.volume_l / inhaled.lungs.volume_l,
        -inhaled.lungs.volume_l,
    )


def _why_not_chosen(scan: ChestScan, chosen: Sequence[ChestScan]) -> str:
    if scan.issues and scan.issues[0].severity >= Severity.LIMIT:
        return scan.issues[0].message
    preferred = min(chosen, key=lambda other: abs(_fall_pct(other, scan)))  # the one of the same phase
    label = preferred.stack.source.label
    if scan.posture != preferred.posture:
        return f"The patient lay in another position than in {label}."
    if abs(_fall_pct(preferred, scan)) >= MIN_FALL_PCT:
        volumes = f"{scan.lungs.volume_l:.1f} L, against {preferred.lungs.volume_l:.1f} L in {label}"
        return f"It shows a different depth of breath: the lung volume is {volumes}."
    if preferred.stack.is_original and not scan.stack.is_original:
        return f"Its images are derived, and {label} is an original reconstruction."
    if scan.kernel != preferred.kernel and scan.texture.sharpness() > preferred.texture.sharpness():
        return f"Its reconstruction kernel is sharper than that of {label}."
    if slice_mm(scan.stack) > slice_mm(preferred.stack) * SLICE_TOLERANCE:
        return f"Its slices are thicker than those of {label}."
    if scan.kernel != preferred.kernel:
        return "No series of the other breathing phase has the same reconstruction kernel."
    return f"It is equivalent to {label}."
