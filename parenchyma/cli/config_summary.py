"""The summary that `init`, `check` and `serve` print: which results each kind of study gets, and where."""

from collections.abc import Iterator, Mapping, Sequence

from analyzers.models.card import Card
from analyzers.models.store import failed_validation, read_card
from analyzers.models.tasks import TASKS
from analyzers.output import counted
from analyzers.protocol import Analyzer, preferred_analyzers
from analyzers.results import Evidence
from node.config import Config, chosen_models
from node.config.peers import OBJECT_KINDS
from node.config.rules import DeliverySettings, Rule
from node.routing.router import Route, route_of


def summarize_config(config: Config, analyzers: Sequence[Analyzer]) -> Iterator[str]:
    cards = {task: read_card(folder) for task, folder in chosen_models(config).items() if folder}
    if not config.rules:
        yield from _result_lines(analyzers, cards, route_of(config, None))
        yield from _delivery_lines(config, config, route_of(config, None), _cards_used(analyzers, cards))
    for index, rule in enumerate(config.rules):
        yield _heading(rule)
        yield from (f"  {line}" for line in _rule_lines(config, index, analyzers, cards))
    yield "Any other study gets no result. `parenchyma studies list` says why."


def destinations_text(config: Config, route: Route) -> str:
    kinds_by_peer = {name: config.peers[name].objects for name in route.send_to}
    return ", ".join(
        name if set(kinds) == set(OBJECT_KINDS) else f"{name} ({' and '.join(kinds)} only)"
        for name, kinds in kinds_by_peer.items()
    )


def _heading(rule: Rule) -> str:
    """Show keywords but no values, because a rule may list patients and the summary is logged."""
    matched, excluded = (", ".join(each.keyword for each in part) for part in (rule.match, rule.exclude))
    parts = [
        f"matching on {matched}" if matched else "matching all",
        f"excluding on {excluded}" if excluded else "",
        f"priority {rule.priority}" if rule.priority else "",
    ]
    return f'Rule "{rule.name}" ({"; ".join(filter(None, parts))})'


def _rule_lines(
    config: Config, index: int, analyzers: Sequence[Analyzer], cards: Mapping[str, Card]
) -> Iterator[str]:
    rule, route = config.rules[index], route_of(config, config.rules[index].name)
    running = [analyzer for analyzer in analyzers if rule.runs(analyzer.name)]
    if earlier := next((other for other in config.rules[:index] if _shadows(other, rule, running)), None):
        yield f'It is never reached: rule "{earlier.name}" selects everything first.'
    elif not running:
        yield "No results: a series that it selects is not analysed, and no later rule applies to it."
    else:
        yield from _result_lines(running, cards, route)
        preferred = preferred_analyzers(analyzers)
        for analyzer in analyzers:
            if not rule.runs(analyzer.name) and any(map(rule.runs, preferred[analyzer.name])):
                yield f"The rule leaves out {analyzer.name}, the fallback for {analyzer.takes}."
        yield from _delivery_lines(config, rule.with_defaults(config), route, _cards_used(running, cards))


def _shadows(earlier: Rule, rule: Rule, running: Sequence[Analyzer]) -> bool:
    covers = bool(rule.analyzers) and all(earlier.runs(analyzer.name) for analyzer in running)
    return not earlier.match and not earlier.exclude and (covers or earlier.analyzers in ((), "all"))


def _result_lines(analyzers: Sequence[Analyzer], cards: Mapping[str, Card], route: Route) -> Iterator[str]:
    # An analyzer that is named after a task gives only that task's score.
    if measuring := [analyzer for analyzer in analyzers if analyzer.name not in TASKS]:
        yield "Measurements, as a structured report, a segmentation and report images:"
        yield from (f"  For {a.takes}: {a.gives}, by {a.name}." for a in measuring)
    scores = {card.task: _describe_score(card, route) for card in _cards_used(analyzers, cards)}
    unscored = [a.name for a in analyzers if a.name in TASKS and a.name not in cards]
    scores |= {task: f"nothing, because no model is chosen for {task}." for task in unscored}
    if scores:
        yield "Scores, each as a structured report and a Grad-CAM image:"
        yield from (f"  For {TASKS[task].takes}: {score}" for task, score in scores.items())
        defined = (TASKS[task] for task in scores if TASKS[task].definition)
        yield from (f"  The {task.title} is for {task.definition}." for task in defined)


def _cards_used(analyzers: Sequence[Analyzer], cards: Mapping[str, Card]) -> list[Card]:
    tasks = {task for analyzer in analyzers for task in getattr(analyzer, "tasks", ())}
    return [card for task, card in cards.items() if task in tasks]


def _describe_score(card: Card, route: Route) -> str:
    score = f"{TASKS[card.task].title}, by the {card.evidence} model {card.name}."
    score = f"{score} {failed_validation(card)}".rstrip()
    return f"no score is sent. Held back: {score}" if _is_held_back(card, route) else score


def _is_held_back(card: Card, route: Route) -> bool:
    return bool(route.send_to) and card.evidence is Evidence.RESEARCH and not route.may_send(card.name)


def _delivery_lines(
    config: Config, settings: DeliverySettings, route: Route, cards: Sequence[Card]
) -> Iterator[str]:
    if not route.send_to:
        yield "Results stay in the data directory, because send_to names no peer."
        return
    if route.hold:
        yield f"Results for {destinations_text(config, route)} are held until `parenchyma studies release`."
    else:
        yield f"Results go to {destinations_text(config, route)}, into the study that they came from."
        if (days := settings.hold_older_than_days) != "never":
            age = counted(days, "day")
            yield f"If a study is over {age} old or undated, they wait for `parenchyma studies release`."
    if route.notify_declined:
        yield "A study that is declined gets a page that says why."
    if any(_is_held_back(card, route) for card in cards):
        yield "To send research scores too, set research_scores to true, or to a list of model names."
