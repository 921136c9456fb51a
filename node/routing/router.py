"""What a rule decides about an analyzer's results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.part10 import UnreadableFileError
from analyzers.dicom.studies import Study
from analyzers.protocol import Analyzer, families_of
from node.config import Config
from node.config.conditions import read_date
from node.config.rules import DeliverySettings, Rule
from node.routing.matching import (
    COMPANION,
    Attributes,
    ImageGroup,
    RuleMatch,
    attributes_of,
    judge,
    subjects_of,
)


@dataclass(frozen=True)
class Route:
    rule: str | None  # its name; None where the site has no rules
    send_to: tuple[str, ...]
    research_scores: bool | tuple[str, ...]
    hold: bool
    notify_declined: bool
    hold_reason: str | None = None  # if it is for the study's age

    def may_send(self, research_model: str | None) -> bool:
        """`research_model` is None for measurements and validated scores, which may always leave."""
        allowed = self.research_scores
        return research_model is None or (allowed if isinstance(allowed, bool) else research_model in allowed)


# MERGED: The rules, applied to an arriving image and to a whole study. docs/routing.md gives the precedence.


NOT_TAKEN = "No rule gives it to an analyzer."
ONLY_WITH_ITS_SCAN = "A segmentation is used only with the scan that it is drawn on."


@dataclass(frozen=True)
class RoutingPlan:
    study: Study  # as the analyzers may see it
    routes: Mapping[str, Route]  # by analyzer; no other may run
    passed_over: Mapping[str, str]  # series UID: why the rules keep it from the analyzers
    reason: str | None = None  # why there are no routes
    subjects: Sequence[ImageGroup] = ()


def priority_of(
    config: Config, accepted_by: Collection[str], header: Callable[[], Header], sender: str
) -> int | None:
    """Return the priority of an image that these analyzers accept, or None if no rule takes it."""
    if not accepted_by or not config.rules:
        return 0 if accepted_by else None
    image = Attributes(header, sender)
    with without_pydicom_warnings():
        taker = judge(config.rules, accepted_by, [image]).taker
        if taker and taker.analyzers and image.values("Modality") != [COMPANION]:
            return taker.priority
    return None


def plan_study(
    config: Config, analyzers: Sequence[Analyzer], study: Study, senders: Mapping[Path, str]
) -> RoutingPlan:
    if not config.rules:
        route = _for_its_age(route_of(config, None), config, study)
        return RoutingPlan(study, {analyzer.name: route for analyzer in analyzers}, {})
    with without_pydicom_warnings():
        subjects = subjects_of(study, config.rules, analyzers, senders)
    routes: dict[str, Route] = {}
    barred: dict[ImageGroup, str] = {}
    for family in _families(analyzers):
        if rule := _followed(config.rules, family, subjects):
            route = _for_its_age(route_of(config, rule.name), rule.with_defaults(config), study)
            routes |= dict.fromkeys(filter(rule.runs, family), route)
            theirs = [subject for subject in subjects if subject.accepted_by.intersection(family)]
            barred |= {subject: why for subject in theirs if (why := _bar(rule, subject.judgement))}
    unused = [s for s in subjects if not (s.accepted_by & routes.keys() or s.is_companion)]
    passed_over = _by_series(subjects, {s: " ".join(s.judgement.sentences()) for s in unused} | barred)
    return RoutingPlan(_without(study, barred), routes, passed_over, None if routes else NOT_TAKEN, subjects)


def route_of(config: Config, rule: str | None) -> Route:
    """Return what the config now says of results made under a rule. One that has gone allows nothing."""
    says = (
        config
        if rule is None
        else next((r.with_defaults(config) for r in config.rules if r.name == rule), None)
    )
    if says is None:
        return Route(rule, (), research_scores=False, hold=True, notify_declined=False)
    return Route(rule, says.send_to, says.research_scores, says.delivery == "hold", says.notify_declined)


def why_not_routed(config: Config, accepted_by: Collection[str], path: Path, sender: str) -> str:
    """Say what the config now makes of a stored image that no rule took when it came."""
    try:
        with without_pydicom_warnings():
            image = attributes_of(path, sender)
            if image.values("Modality") == [COMPANION]:
                return ONLY_WITH_ITS_SCAN
            judgement = judge(config.rules, accepted_by, [image])
    except UnreadableFileError:
        return NOT_TAKEN
    if not config.rules or (judgement.taker and judgement.taker.analyzers):
        return "No rule took it when it came. The config now would: `parenchyma studies retry` analyses it."
    return " ".join(judgement.sentences())


def _families(analyzers: Sequence[Analyzer]) -> list[list[str]]:
    """An analyzer and its fallbacks follow one rule, so that one replaces another wherever it went."""
    heads = families_of(analyzers)
    return [[name for name in heads if heads[name] == head] for head in dict.fromkeys(heads.values())]


def _followed(rules: Sequence[Rule], family: Sequence[str], subjects: Sequence[ImageGroup]) -> Rule | None:
    """Return the highest rule that takes a series for one of these analyzers."""
    takers = [s.taker for s in subjects if s.taker and any(map(s.taker.runs, s.accepted_by & set(family)))]
    return min(takers, key=rules.index, default=None)


def _bar(rule: Rule, judgement: RuleMatch) -> str | None:
    """Say why a series is not to be measured: the rule excludes it, or a higher one stops it."""
    if rule.name in judgement.exclusions:
        return judgement.refusal_by(rule)
    taker, rules = judgement.taker, judgement.rules
    if taker and not taker.analyzers and rule in rules[rules.index(taker) :]:
        return judgement.sentences()[-1]
    return None


def _without(study: Study, barred: Collection[ImageGroup]) -> Study:
    excluded = {instance.path: instance for subject in barred for instance in subject.instances}
    kept = tuple(instance for instance in study.instances if instance.path not in excluded)
    return replace(study, instances=kept, excluded=tuple(excluded.values()))


def _by_series(subjects: Sequence[ImageGroup], whys: Mapping[ImageGroup, str]) -> dict[str, str]:
    """By SOP instance UID where another image of the series may be used, as analyzers do it."""
    in_use = {subject.series_uid for subject in subjects if subject not in whys}
    firsts = [(subject.instances[0], why) for subject, why in whys.items()]
    return {f.sop_instance_uid if f.series_uid in in_use else f.series_uid: why for f, why in firsts}


def _for_its_age(route: Route, handling: DeliverySettings, study: Study) -> Route:
    if route.hold or (limit := handling.hold_older_than_days) == "never":
        return route
    one_a_series = {instance.series_uid: instance.path for instance in study.instances}
    images = (attributes_of(path, "") for path in one_a_series.values())
    stated = (value for image in images for value in image.values("StudyDate"))
    made = min(filter(None, map(read_date, stated)), default=None)
    if made and (date.today() - made).days <= limit:
        return route
    why = f"is older than hold_older_than_days ({limit})" if made else "has no date to show that it is recent"
    return replace(route, hold=True, hold_reason=f"It is held because the study {why}.")
