"""`follow_up`: finds the earlier visit to compare a CT result with, or says why there is none.

It reads only stored visits, and does not import torch, so the node's listening process can call it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from analyzers import signature
from analyzers.change import Change, describe_change, reported_measures
from analyzers.ct import measures, segments
from analyzers.output import counted
from analyzers.product import VERSION
from analyzers.results import Measure, Result, Status
from analyzers.visits import MAX_STUDIES_PER_ID, WHOLE_LUNG, Visit, is_linkable_id

NAME = "follow_up"
MAX_THICKNESS_RATIO = 1.3  # 1 mm is compared with 1.25 mm, but not with 1.5 mm
MAX_VOLUME_RATIO = 1.25
MAX_DENSE_SHARE = 0.05  # of the lung volume. Losing this much healthy lung takes LAA-950 from 50 to 52.6 %
MAX_KVP_DIFFERENCE, MAX_BLUR_DIFFERENCE_MM = 10, 1.0


def compare(own: Sequence[Visit], others: Iterable[Visit]) -> Result | None:
    """Return a study's `follow_up` result, or None if its patient has no earlier visit.

    `own` are the study's visits, and `others` all those with its patient ID, in any order.
    """
    if not own or not is_linkable_id(own[0].patient_id):
        return None
    now = max(own, key=_order)
    by_study = {each.study_uid: each for each in sorted(others, key=_order) if _is_same_record(each, now)}
    by_study.pop(now.study_uid, None)
    visits = sorted(by_study.values(), key=_order)
    earlier = [each for each in visits if not now.date or (each.date and _order(each) < _order(now))]
    if not earlier or len(visits) >= MAX_STUDIES_PER_ID:
        return None
    declined = Result(NAME, VERSION, Status.DECLINED, compared=(earlier[-1], now))
    if not now.date:
        return replace(declined, reason="This study has no date, so it cannot be ordered among the others.")
    strangers = [each for each in visits if _why_another_person(each, now)]
    if any(_why_another_person(each, strangers[0]) for each in strangers[1:]):
        reason = "Studies of three or more people seem to share this patient ID, so none of them is compared."
        return replace(declined, reason=reason)
    reasons = [_why_another_person(each, now) or "; ".join(_differences(each, now)) for each in earlier]
    # Of several comparable studies on one day, the last one stands for that day.
    by_date = {each.date: each for each, why in zip(earlier, reasons, strict=True) if not why}
    latest = f"CT of {earlier[-1].date} was not compared with this one: {reasons[-1]}."
    if not by_date:
        return replace(declined, reason=f"The {latest}")
    notes = [f"The more recent {latest}"] if reasons[-1] and earlier[-1].date != now.date else []
    if count := sum(map(bool, reasons)):
        notes.append(f"The charts leave out {counted(count, 'earlier CT')} that cannot be compared.")
    comparison = describe_change([*by_date.values(), now], notes)
    pair = comparison.visits[-2:]
    warnings = tuple(f"CT of {each.date}: {warning}" for each in pair for warning in each.warnings)
    return Result(
        NAME, VERSION, Status.DONE, warnings=warnings, comparison=comparison, compared=(*earlier, now)
    )


def is_same_person(first: Visit, second: Visit) -> bool:
    is_same_record = is_linkable_id(first.patient_id) and _is_same_record(first, second)
    return is_same_record and not _why_another_person(first, second) and _can_match_anatomy(first, second)


def key_figures(visit: Visit) -> dict[Measure, float]:
    """Return the main figures of both lungs, as they were reported: not adjusted for the depth of breath."""
    main = (measures.VOLUME, measures.INSPIRATORY_VOLUME, measures.LAA950, measures.PERC15, measures.FSAD)
    return {each: visit.figures[WHOLE_LUNG][each.key] for each in reported_measures(visit) if each in main}


def _order(visit: Visit) -> tuple[object, ...]:
    """Sort by time, and the visits of one study by how many figures they have."""
    return visit.date, visit.time, visit.study_uid, len(visit.figures[WHOLE_LUNG]), visit.series_uid


def _disagree(first: object, second: object) -> bool:
    """A value that is not known contradicts nothing."""
    return bool(first and second and first != second)


def _is_same_record(first: Visit, second: Visit) -> bool:
    return first.patient_id == second.patient_id and not _disagree(first.issuer, second.issuer)


def _can_match_anatomy(first: Visit, second: Visit) -> bool:
    return first.method == second.method and bool(first.signature.keys() & second.signature.keys())


def _why_another_person(first: Visit, second: Visit) -> str | None:
    if _disagree(first.birth_date, second.birth_date) or _disagree(first.sex, second.sex):
        return "the birth date or the sex differs, so it may be of another person with the same patient ID"
    if _can_match_anatomy(first, second) and not signature.is_same_chest(first.signature, second.signature):
        causes = "another person under the same patient ID, surgery, or a very different depth of breath"
        return f"the anatomy differs, as it does with {causes}"
    return None


def _differences(prior: Visit, now: Visit) -> Iterator[str]:
    """Yield a clause for each thing that rules out a comparison."""
    if prior.date == now.date:
        yield "both studies are of the same day, so neither is a follow-up of the other"
    elif prior.method != now.method:
        yield "it was analysed by a release with another method, so analyse it again"
    elif prior.series_uid == now.series_uid or prior.cumulative_pct == now.cumulative_pct:
        yield "both studies have the same images"
    elif not _can_match_anatomy(prior, now):
        yield "too little lung is in both scans to confirm that they are of the same person"
    else:
        yield from _acquisition_differences(prior, now)
        yield from _analysis_differences(prior, now)


def _acquisition_differences(prior: Visit, now: Visit) -> Iterator[str]:
    if prior.has_contrast or now.has_contrast:
        yield f"{_which(prior.has_contrast, now.has_contrast)} had intravenous contrast, which raises density"
    if _disagree(prior.kernel, now.kernel):
        yield f"the reconstruction kernel differs ({prior.kernel} then, {now.kernel} now)"
    elif not (prior.kernel and now.kernel) and prior.is_sharp != now.is_sharp:
        yield f"the reconstruction kernel differs ({_which(prior.is_sharp, now.is_sharp)} is sharp)"
    elif abs(now.blur_mm - prior.blur_mm) > MAX_BLUR_DIFFERENCE_MM:
        yield "one scan needed far more smoothing, as with a sharper kernel or a much lower dose"
    if not 1 / MAX_THICKNESS_RATIO <= now.thickness_mm / prior.thickness_mm <= MAX_THICKNESS_RATIO:
        yield f"the slice thickness differs ({prior.thickness_mm:.3g} mm then, {now.thickness_mm:.3g} mm now)"
    if prior.kvp and now.kvp and abs(prior.kvp - now.kvp) > MAX_KVP_DIFFERENCE:
        yield f"the tube voltage differs ({prior.kvp:g} kV then, {now.kvp:g} kV now)"
    if _disagree(prior.posture, now.posture):
        yield "the patient lay in another position"


def _analysis_differences(prior: Visit, now: Visit) -> Iterator[str]:
    lacks_density = [measures.PERC15.key not in each.figures[WHOLE_LUNG] for each in (prior, now)]
    if any(lacks_density):
        yield f"{_which(*lacks_density)} gave no density figures, and volume follows the depth of breath"
    elif any((lung.key in prior.figures) != (lung.key in now.figures) for lung in segments.LUNGS):
        yield "one of the lungs was found in only one of the scans"
    elif abs(share := _new_dense_share(prior, now)) > MAX_DENSE_SHARE:
        more = f"{_which(share < 0, share > 0)} has more dense tissue or fluid in place of lung"
        yield f"{more}, so the two measure different parts of the lungs"
    elif not 1 / MAX_VOLUME_RATIO <= Change(prior, now).volume_ratio() <= MAX_VOLUME_RATIO:
        yield "the lung volumes differ by over a quarter, as with another depth of breath, too much to adjust"
    if prior.was_forced or now.was_forced:
        yield f"{_which(prior.was_forced, now.was_forced)} was analysed outside the acquisition limits"
    for then_hu, now_hu in zip(prior.thresholds_hu, now.thresholds_hu, strict=False):
        if then_hu != now_hu:
            yield f"a threshold differs (−{-then_hu} HU then, −{-now_hu} HU now)"
    if ("lungs" in prior.supplied_masks) != ("lungs" in now.supplied_masks):
        yield "only one of the scans was measured in a supplied lung mask"


def _new_dense_share(prior: Visit, now: Visit) -> float:
    """The lung mask leaves out consolidation, which makes any emphysema a larger share of the rest."""
    then_ml, now_ml = (each.figures[WHOLE_LUNG].get(measures.DENSE_LUNG.key, 0) for each in (prior, now))
    return (now_ml - then_ml) / 1000 / max(Change(prior, now).values(measures.INSPIRATORY_VOLUME))


def _which(is_prior: bool, is_now: bool) -> str:
    return "each scan" if is_prior and is_now else "the earlier scan" if is_prior else "this scan"
