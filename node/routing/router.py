"""Routes an arriving image or a whole study. docs/routing.md says which rule wins."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.part10 import UnreadableFileError
from analyzers.dicom.studies import Study
from analyzers.protocol import Analyzer, families_of
from node.config import Config
from node.config.conditions import read_date
from node.config.rules import Rule
from node.routing.matching import Attributes, ImageGroup, RuleMatch, attributes_of, group_images, match_rules

NOT_SELECTED = "No routing rule selects it for analysis."
SEGMENTATION_NEEDS_SCAN = "A segmentation is used only together with the scan that it was drawn on."


@dataclass(frozen=True)
class Route:
    """Where an analyzer's results go, and whether they are held."""

    rule: str | None  # the rule's name; None if the config has no rules
    send_to: tuple[str, ...]
    research_scores: bool | tuple[str, ...]
    hold: bool
    notify_declined: bool
    hold_reason: str | None = None  # set only if the study's age or an upload caused the hold
    holds_new_versions: bool = False  # even for a peer that has the previous one
    barred: frozenset[str] = frozenset()  # peers that get nothing, even if they have the previous version
    is_prior_only: bool = False  # the study was fetched only to be compared with

    def may_send(self, research_model: str | None) -> bool:
        """`research_model` is None for measurements and validated scores, which may always be sent."""
        allowed = self.research_scores
        return research_model is None or (allowed if isinstance(allowed, bool) else research_model in allowed)


@dataclass(frozen=True)
class RoutingPlan:
    study: Study  # with the images that the rules exclude moved to `excluded`
    routes: Mapping[str, Route]  # by analyzer name; only these analyzers run
    passed_over: Mapping[str, str]  # by series or instance UID: why the rules keep it from the analyzers
    reason: str | None = None  # why there are no routes
    groups: Sequence[ImageGroup] = ()


def priority_of(
    config: Config, accepted_by: Collection[str], header: Callable[[], Header], sender: str
) -> int | None:
    """Return the priority of an image that the named analyzers accept, or None if no rule selects it."""
    if not accepted_by or not config.rules:
        return 0 if accepted_by else None
    image = Attributes(header, sender)
    with without_pydicom_warnings():
        rule = match_rules(config.rules, accepted_by, [image]).selected_by
        return rule.priority if rule and rule.analyzers and image.values("Modality") != ["SEG"] else None


def plan_study(
    config: Config, analyzers: Sequence[Analyzer], study: Study, senders: Mapping[Path, str]
) -> RoutingPlan:
    """Decide which analyzers run on a study, which images they may use, and where their results go."""
    if not config.rules:
        route = hold_if_old(route_of(config, None), config, _study_dates(study))
        return RoutingPlan(study, {analyzer.name: route for analyzer in analyzers}, {})
    with without_pydicom_warnings():
        groups = group_images(study, config.rules, analyzers, senders)
    routes: dict[str, Route] = {}
    excluded: dict[ImageGroup, str] = {}
    for family in _families(analyzers):
        if rule := _winning_rule(config.rules, family, groups):
            route = hold_if_old(route_of(config, rule.name), config, _study_dates(study))
            routes |= dict.fromkeys(filter(rule.runs, family), route)
            inputs = [group for group in groups if group.accepted_by.intersection(family)]
            excluded |= {g: g.match.explain_rule(by) for g in inputs if (by := _excluded_by(rule, g.match))}
    unused = [group for group in groups if not (group.accepted_by & routes.keys() or group.is_segmentation)]
    passed_over = _by_uid(groups, {group: " ".join(group.match.explain()) for group in unused} | excluded)
    reason = None if routes else NOT_SELECTED
    return RoutingPlan(_exclude(study, excluded), routes, passed_over, reason, groups)


def route_of(config: Config, rule: str | None) -> Route:
    """Return the current route for results made under a rule. A rule that was removed has no destination."""
    named = (each.with_defaults(config) for each in config.rules if each.name == rule)
    if (found := config if rule is None else next(named, None)) is None:
        return Route(rule, (), research_scores=False, hold=True, notify_declined=False)
    return Route(rule, found.send_to, found.research_scores, found.delivery == "hold", found.notify_declined)


def why_not_routed(config: Config, accepted_by: Collection[str], path: Path, sender: str) -> str:
    """Explain, from the current config, a stored image that no rule selected when it arrived."""
    try:
        with without_pydicom_warnings():
            image = attributes_of(path, sender)
            if image.values("Modality") == ["SEG"]:
                return SEGMENTATION_NEEDS_SCAN
            match = match_rules(config.rules, accepted_by, [image])
    except UnreadableFileError:
        return NOT_SELECTED
    if not config.rules or (match.selected_by and match.selected_by.analyzers):
        return "No rule selected it on arrival, but the current config does. Run `parenchyma studies retry`."
    return " ".join(match.explain())


def _families(analyzers: Sequence[Analyzer]) -> list[list[str]]:
    """Group each analyzer with its fallbacks. They share a rule, so a replacement reaches the same peers."""
    heads = families_of(analyzers)
    return [[name for name in heads if heads[name] == head] for head in dict.fromkeys(heads.values())]


def _winning_rule(rules: Sequence[Rule], family: Sequence[str], groups: Sequence[ImageGroup]) -> Rule | None:
    """Return the earliest rule that selects a group for an analyzer of the family."""
    found = [r for g in groups if (r := g.selected_by) and any(map(r.runs, g.accepted_by & set(family)))]
    return min(found, key=rules.index, default=None)


def _excluded_by(winner: Rule, match: RuleMatch) -> Rule | None:
    """Return the rule that forbids measuring a group: the winner, or an earlier rule with no analyzers."""
    if winner.name in match.exclusions:
        return winner
    first, rules = match.selected_by, match.rules
    return first if first and not first.analyzers and winner in rules[rules.index(first) :] else None


def _exclude(study: Study, groups: Collection[ImageGroup]) -> Study:
    excluded = {instance.path: instance for group in groups for instance in group.instances}
    kept = tuple(instance for instance in study.instances if instance.path not in excluded)
    return replace(study, instances=kept, excluded=tuple(excluded.values()))


def _by_uid(groups: Sequence[ImageGroup], reasons: Mapping[ImageGroup, str]) -> dict[str, str]:
    """Key each reason by series UID, or by SOP instance UID if other images of the series are still used."""
    used = {group.series_uid for group in groups if group not in reasons}
    firsts = [(group.instances[0], reason) for group, reason in reasons.items()]
    return {f.sop_instance_uid if f.series_uid in used else f.series_uid: reason for f, reason in firsts}


def _study_dates(study: Study) -> Iterator[str]:
    for path in {instance.series_uid: instance.path for instance in study.instances}.values():
        yield from attributes_of(path).values("StudyDate")


def hold_if_old(route: Route, config: Config, dates: Iterable[str]) -> Route:
    settings = next((rule.with_defaults(config) for rule in config.rules if rule.name == route.rule), config)
    if route.hold or (limit := settings.hold_older_than_days) == "never":
        return route
    oldest = min(filter(None, map(read_date, dates)), default=None)
    if oldest and (date.today() - oldest).days <= limit:
        return route
    why = f"is older than hold_older_than_days ({limit})" if oldest else "has no date, and so may be old"
    return replace(route, hold=True, hold_reason=f"It is held because the study {why}.")
