"""The change between two comparable visits: the figures, whether it exceeds chance, and the sentences.

A deeper breath spreads the same tissue over more volume, so lung looks emphysematous that is not.
docs/follow-up.md explains how the figures are adjusted for that, and where the limits come from.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

import numpy as np

from analyzers.ct import measures, segments
from analyzers.ct.measures import INSPIRATORY_VOLUME, LAA950, PERC15
from analyzers.output import counted
from analyzers.results import PRIVATE_SCHEME, Code, ComparedMeasure, Comparison, Measure, Region, Trend
from analyzers.thresholds import AIR_HU, EMPHYSEMA_HU, NOTABLE_HAA_PCT, Thresholds
from analyzers.visits import HISTOGRAM_HU, WHOLE_LUNG, Visit

# What two scans of an unchanged patient can differ by. The share is of Perc15's density above air.
LAA950_LIMIT_PCT, PERC15_LIMIT_HU, PERC15_LIMIT_SHARE = 3.7, 11.0, 0.15
# Unadjusted figures are subtracted only if the larger lung volume is within this factor of the smaller.
SAME_BREATH_RATIO = {INSPIRATORY_VOLUME: 1.05, measures.EXPIRATORY_VOLUME: 1.1}
DRIFT_ERROR_HU, UNKNOWN_DRIFT_HU = 2, 8  # allowed for either way: the second if a scan shows no room air
BLUR_HU_PER_MM2 = 40  # the most that a blur raises Perc15, by its variance: it spreads vessels into emphysema
_MAX_CODE_LENGTH = 16


def _derived(measure: Measure, key: str, prefix: str, label: str) -> Measure:
    assert measure.code
    code = Code(f"{prefix}-{measure.code.value}"[:_MAX_CODE_LENGTH], PRIVATE_SCHEME, label)
    return Measure(f"{key}_{measure.key}", label, measure.unit, code)


def _compared(now: Measure) -> ComparedMeasure:
    change = _derived(now, "change", "D", f"{now.label}, change")
    unit = measures.POINTS if now.unit == measures.PERCENT else now.unit
    prior = _derived(now, "prior", "P", f"{now.label}, earlier study")
    return ComparedMeasure(prior, now, replace(change, unit=unit, headline=now in ADJUSTED))


ADJUSTED = tuple(_derived(each, "adjusted", "A", f"{each.label}, adjusted") for each in (LAA950, PERC15))
ADJUSTED_LAA950, ADJUSTED_PERC15 = ADJUSTED
_LOBE_KEYS = {m.key for m in (ADJUSTED_PERC15, INSPIRATORY_VOLUME, LAA950, measures.FSAD, measures.EMPHYSEMA)}


@dataclass(frozen=True)
class Change:
    """Both visits have density figures."""

    prior: Visit
    now: Visit

    def volume_ratio(self, measure: Measure = INSPIRATORY_VOLUME) -> float:
        """Return the volume now over the earlier one, or infinity if either is not known."""
        then_l, now_l = (visit.figures[WHOLE_LUNG].get(measure.key) for visit in (self.prior, self.now))
        return now_l / then_l if now_l and then_l else np.inf

    @property
    def drift_hu(self) -> float:
        """How much denser air measures now: scanners drift (Parr et al. 2004)."""
        then_hu, now_hu = self.prior.air_hu, self.now.air_hu
        return 0 if then_hu is None or now_hu is None else now_hu - then_hu

    def adjusted(self, region: str = WHOLE_LUNG) -> dict[Measure, float]:
        """Return figures at the prior's lung volume, by the sponge model: density × volume is constant."""
        air_hu, ratio = self.prior.air_hu or AIR_HU, self.volume_ratio()

        def adjust(hu: float) -> float:
            return air_hu + (hu - self.drift_hu - air_hu) * ratio

        values = {ADJUSTED_PERC15: adjust(self.now.figures[region][PERC15.key])}
        if region == WHOLE_LUNG:
            laa_pct = np.interp(
                EMPHYSEMA_HU, [adjust(float(hu)) for hu in HISTOGRAM_HU], self.now.cumulative_pct
            )
            return {ADJUSTED_LAA950: float(laa_pct)} | values
        return values

    @property
    def limits(self) -> dict[Measure, float]:
        density = self.values(PERC15)[0] - AIR_HU
        return {LAA950: LAA950_LIMIT_PCT, PERC15: max(PERC15_LIMIT_HU, PERC15_LIMIT_SHARE * density)}

    @cached_property
    def estimates(self) -> dict[Measure, list[float]]:
        """Return each figure's adjusted change, then its change under the other plausible corrections.

        The sponge model is only an average. Trapped lung may not inflate at all, and lung whose histogram is
        mostly noise moves by as much as the mean density does. Noise mimics emphysema, and blur hides it.
        """
        adjusted = np.subtract(list(self.adjusted().values()), [self.values(m)[0] for m in self.limits])
        mean_shift_hu = (self.values(measures.MEAN_DENSITY)[1] - AIR_HU) * (self.volume_ratio() - 1)
        doubt_hu = DRIFT_ERROR_HU if self.prior.air_hu and self.now.air_hu else UNKNOWN_DRIFT_HU
        unblur_hu = BLUR_HU_PER_MM2 * (self.prior.blur_mm**2 - self.now.blur_mm**2)
        ranges_hu = np.sort([(0, mean_shift_hu), (0, unblur_hu), (-doubt_hu, doubt_hu)])
        shifts_hu = ranges_hu.sum(0) - self.drift_hu
        found = [adjusted]
        for noise_hu in (0, max(self.prior.noise_hu, self.now.noise_hu)):
            found += [
                _figures(self.now, hu, noise_hu) - _figures(self.prior, 0, noise_hu) for hu in shifts_hu
            ]
        return dict(zip(self.limits, np.transpose(found).tolist(), strict=True))

    @property
    def beyond_limit(self) -> list[Measure]:
        """The figures that exceed their limit, in one direction, under every correction."""
        found = self.estimates
        return [m for m, limit in self.limits.items() if min(found[m]) > limit or max(found[m]) < -limit]

    @property
    def is_in_doubt(self) -> bool:
        """Whether an adjusted change exceeds its limit, but not under every correction."""
        return not self.beyond_limit and any(abs(self.estimates[m][0]) > x for m, x in self.limits.items())

    def has_same_breath(self, volume: Measure = INSPIRATORY_VOLUME) -> bool:
        return 1 / SAME_BREATH_RATIO[volume] <= self.volume_ratio(volume) <= SAME_BREATH_RATIO[volume]

    def values(self, measure: Measure) -> tuple[float, float]:
        return self.prior.figures[WHOLE_LUNG][measure.key], self.now.figures[WHOLE_LUNG][measure.key]


def _figures(visit: Visit, shift_hu: float, noise_hu: float) -> np.ndarray:
    """Return LAA-950 and Perc15, as they would be with denser lung and at least this much noise."""
    pct, hu = np.array(visit.cumulative_pct), HISTOGRAM_HU + shift_hu
    if noise_hu > visit.noise_hu:
        from scipy.ndimage import gaussian_filter1d  # slow to import, and most runs compare nothing

        pct = gaussian_filter1d(pct, np.sqrt(noise_hu**2 - visit.noise_hu**2) / (hu[1] - hu[0]))
    return np.array([np.interp(EMPHYSEMA_HU, hu, pct), np.interp(15, pct, hu)])


def reported_measures(visit: Visit) -> list[Measure]:
    """Return the measures that a visit has for both lungs, in the order of reports."""
    known = [*measures.REPORT_ORDER, *map(measures.low_attenuation, visit.thresholds_hu[:1])]
    found = {each.key: each for each in known if each.key in visit.figures[WHOLE_LUNG]}
    return sorted(found.values(), key=measures.report_position)


def describe_change(visits: Sequence[Visit], notes: Sequence[str]) -> Comparison:
    """Compare the last of a patient's comparable visits with the one before it."""
    *_, prior, now = visits
    change, thresholds = Change(prior, now), Thresholds(*now.thresholds_hu)
    shared = [each for each in reported_measures(now) if each.key in prior.figures[WHOLE_LUNG]]
    rows = tuple(_compared(replace(each, headline=False)) for each in (*ADJUSTED, *shared))
    withheld, why = _withheld_differences(change, shared)
    parameters = (thresholds.emphysema_parameter, thresholds.trapping_parameter)
    return Comparison(
        title="Lung follow-up",
        summary=" ".join([*_verdict(change), *_slow_change(visits, change), *_unjudged(change, shared)]),
        regions=tuple(_regions(change, rows, {each.key for each in withheld})),
        notes=(*_notes(change), *why, *notes),
        parameters=parameters if measures.FSAD in shared else parameters[:1],
        rows=rows,
        changed=bool(change.beyond_limit),
        is_in_doubt=change.is_in_doubt,
        visits=tuple(visits),
        trends=tuple(_trends([Change(prior, visit) for visit in visits])),
    )


def _trends(changes: Sequence[Change]) -> Iterator[Trend]:
    """Each of the changes is from the prior."""
    for adjusted, (measure, limit) in zip(ADJUSTED, changes[0].limits.items(), strict=True):
        found = np.array([each.estimates[measure] for each in changes])
        found[-2] = 0  # the prior is the reference
        found += changes[0].values(measure)[0]
        yield Trend(adjusted, tuple(map(tuple, found.tolist())), limit)
    yield Trend(INSPIRATORY_VOLUME, tuple(each.values(INSPIRATORY_VOLUME)[1:] for each in changes))


def _withheld_differences(change: Change, shared: Sequence[Measure]) -> tuple[list[Measure], list[str]]:
    """Return the measures whose difference would mislead, and why."""
    densities = [each for each in shared if each.unit != measures.LITRES]
    why = "No difference is given for {}, since the breath or the scan could account for it."
    if change.is_in_doubt:
        return [*ADJUSTED, *densities], [why.format("densities")]
    looks_changed = any(np.ptp(change.values(m)) > limit for m, limit in change.limits.items())
    if not change.has_same_breath() or (looks_changed and not change.beyond_limit):
        return densities, [why.format("unadjusted densities")]
    own_laa = measures.low_attenuation(change.now.thresholds_hu[0])
    inspiratory = (PERC15, measures.MEAN_DENSITY, measures.HAA, LAA950, measures.LAA910, own_laa)
    expiratory = [each for each in densities if each not in inspiratory]
    is_alike = change.has_same_breath(measures.EXPIRATORY_VOLUME)
    if expiratory and not (is_alike and change.prior.expiration == change.now.expiration):
        return expiratory, [why.format("figures that use the expiration")]
    return [], []


def _regions(change: Change, rows: Sequence[ComparedMeasure], withheld: set[str]) -> Iterator[Region]:
    prior, now = change.prior, change.now
    has_one_source = prior.supplied_masks == now.supplied_masks
    lobes = (segments.UPPER_AND_MIDDLE_LOBES, *segments.LOBES) if has_one_source else ()
    for segment in (*segments.LUNGS, *lobes):
        if (earlier := prior.figures.get(segment.key)) and (later := now.figures.get(segment.key)):
            then = earlier | {m.key: v for m, v in Change(prior, prior).adjusted(segment.key).items()}
            later = later | {m.key: v for m, v in change.adjusted(segment.key).items()}
            keys = then.keys() & later.keys() & (_LOBE_KEYS if segment in lobes else then.keys())
            values: dict[Measure, float] = {}
            for row in (row for row in rows if row.now.key in keys):
                key = row.now.key
                values |= {row.prior: then[key], row.now: later[key]}
                values |= {} if key in withheld else {row.change: later[key] - then[key]}
            yield Region(segment, (0, 0, 0), values)


def _verdict(change: Change) -> Iterator[str]:
    days = (date.fromisoformat(change.now.date) - date.fromisoformat(change.prior.date)).days
    interval = counted(days, "day") if days < 60 else counted(round(days / 30.44), "month")
    since = f"since the CT of {change.prior.date}, {interval} earlier"
    laa, perc15 = change.estimates[LAA950][0], change.estimates[PERC15][0]
    figures = f"LAA-950 {laa:+z.1f} points, Perc15 {perc15:+z.0f} HU".replace(" -", " −")
    adjusted, chance = f"(adjusted for lung volume: {figures})", "what two scans differ by anyway"
    if beyond := change.beyond_limit:
        yield f"Low-attenuation lung has {_direction(change)} {since} {adjusted}."
        yield f"The change in {' and '.join(each.label for each in beyond)} exceeds {chance}."
    elif change.is_in_doubt:
        yield f"A change in low-attenuation lung {since}, can be neither shown nor ruled out."
        yield "The depth of breath, noise or calibration could account for the difference between the scans."
    else:
        yield f"Low-attenuation lung shows no change {since}, beyond {chance} {adjusted}."


def _direction(change: Change) -> str:
    measure = change.beyond_limit[0]
    return "increased" if (change.estimates[measure][0] > 0) == (measure == LAA950) else "decreased"


def _slow_change(visits: Sequence[Visit], change: Change) -> Iterator[str]:
    """Disease can progress by less than the limit between any two visits."""
    if not change.beyond_limit and (overall := Change(visits[0], visits[-1])).beyond_limit:
        yield f"Since the CT of {visits[0].date}, low-attenuation lung has {_direction(overall)}."


def _unjudged(change: Change, shared: Sequence[Measure]) -> Iterator[str]:
    def then_and_now(measure: Measure) -> str:
        return "was {} and is {}".format(*map(measure.format, change.values(measure)))

    if not change.has_same_breath():
        breath = "deeper" if change.volume_ratio() > 1 else "shallower"
        yield f"Lung volume {then_and_now(INSPIRATORY_VOLUME)}, which may be only a {breath} breath."
    if max(change.values(measures.HAA)) > NOTABLE_HAA_PCT:
        haa = f"High-attenuation lung {then_and_now(measures.HAA)}"
        yield f"{haa}; this varies with the depth of breath, and is not judged."
    if measures.FSAD in shared:
        breath = f"the breath out (expiratory volume {then_and_now(measures.EXPIRATORY_VOLUME)})"
        yield f"fSAD {then_and_now(measures.FSAD)}; this varies with {breath}, and is not judged."


def _notes(change: Change) -> Iterator[str]:
    prior, now = change.prior, change.now
    yield f"Adjusted figures are at the lung volume and the calibration of {prior.date}."
    yield "Only the adjusted figures of both lungs together are judged. There are no limits for the others."
    if len(prior.figures.keys() & now.figures.keys()) > len(segments.LUNGS):
        yield "Each scan has its own lobe boundaries, and their placement alone can alter a lobe."
    if prior.air_hu is None or now.air_hu is None:
        yield "A scan shows no air around the patient, so drift of the scanner was not corrected."
    if prior.scanner != now.scanner:
        yield "The scans come from different models of scanner, and may differ by more than the limits."
