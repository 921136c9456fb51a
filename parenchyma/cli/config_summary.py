"""What `init`, `check` and `serve` say will come back for each kind of study."""

from collections.abc import Iterator, Mapping, Sequence

from analyzers.models.card import Card
from analyzers.models.store import read_card
from analyzers.models.tasks import PAIR_KINDS, TASKS, Task
from analyzers.protocol import Analyzer, preferred_analyzers
from analyzers.results import Evidence
from node.config import Config, chosen_models
from node.config.peers import OBJECT_KINDS
from node.config.rules import DeliverySettings, Rule
from node.routing.router import Route, route_of
from node.wording import counted

OTHER_STUDIES = "For any other study: nothing. `parenchyma studies list` says why."


def summarize_config(config: Config, analyzers: Sequence[Analyzer]) -> Iterator[str]:
    cards = {task: read_card(folder) for task, folder in chosen_models(config).items() if folder}
    if not config.rules:
        yield from _results(analyzers, cards, route_of(config, None))
        yield OTHER_STUDIES
        yield from _fate(config, config, route_of(config, None), _scored(analyzers, cards))
        return
    for index, rule in enumerate(config.rules):
        yield _heading(rule)
        yield from (f"  {line}" for line in _under_rule(config, index, analyzers, cards))
    yield OTHER_STUDIES


def destinations_text(config: Config, route: Route) -> str:
    kinds = {name: config.peers[name].objects for name in route.send_to}
    return ", ".join(
        name if set(taken) == set(OBJECT_KINDS) else f"{name} ({' and '.join(taken)} only)"
        for name, taken in kinds.items()
    )


def _heading(rule: Rule) -> str:
    """It gives no value, as a rule may list patients and this goes to the service's log."""
    matched, excluded = (", ".join(line.keyword for line in lines) for lines in (rule.match, rule.exclude))
    parts = [
        f"matching on {matched}" if matched else "matching all",
        f"excluding on {excluded}" if excluded else "",
        f"priority {rule.priority}" if rule.priority else "",
    ]
    return f'Rule "{rule.name}" ({"; ".join(filter(None, parts))})'


def _under_rule(
    config: Config, index: int, analyzers: Sequence[Analyzer], cards: Mapping[str, Card]
) -> Iterator[str]:
    rule, route = config.rules[index], route_of(config, config.rules[index].name)
    named = [analyzer for analyzer in analyzers if rule.runs(analyzer.name)]
    if higher := next((other for other in config.rules[:index] if _shadows(other, rule, named)), None):
        yield f'It is never reached: rule "{higher.name}" takes everything first.'
    elif not named:
        yield "Nothing: what it takes is not analysed, and no lower rule gets it."
    else:
        yield from _results(named, cards, route)
        yield from _fallbacks_left_out(rule, analyzers)
        yield from _fate(config, rule.with_defaults(config), route, _scored(named, cards))


def _fallbacks_left_out(rule: Rule, analyzers: Sequence[Analyzer]) -> Iterator[str]:
    preferred = preferred_analyzers(analyzers)
    for analyzer in analyzers:
        if not rule.runs(analyzer.name) and any(map(rule.runs, preferred[analyzer.name])):
            yield f"The rule leaves out {analyzer.name}, the fallback for {analyzer.takes}."


def _shadows(higher: Rule, rule: Rule, named: Sequence[Analyzer]) -> bool:
    covers = bool(rule.analyzers) and all(higher.runs(analyzer.name) for analyzer in named)
    return not higher.match and not higher.exclude and (covers or higher.analyzers in ((), "all"))


def _results(analyzers: Sequence[Analyzer], cards: Mapping[str, Card], route: Route) -> Iterator[str]:
    """An analyzer that bears a task's name gives that score and nothing else."""
    if measuring := [analyzer for analyzer in analyzers if analyzer.name not in TASKS]:
        yield "Measurements, as a structured report, a segmentation and report images:"
        yield from (f"  For {a.takes}: {a.gives}, by {a.name}." for a in measuring)
    scores = {card.task: _score(TASKS[card.task], card, route) for card in _scored(analyzers, cards)}
    unscored = [a.name for a in analyzers if a.name in TASKS and a.name not in cards]
    scores |= {task: f"nothing, because no model is chosen for {task}." for task in unscored}
    if scores:
        yield "Scores, each as a structured report and a Grad-CAM image:"
        yield from (f"  For {TASKS[task].takes}: {score}" for task, score in scores.items())
        defined = (TASKS[task] for task in scores if TASKS[task].definition)
        yield from (f"  The {task.title} is for {task.definition}." for task in defined)


def _scored(analyzers: Sequence[Analyzer], cards: Mapping[str, Card]) -> list[Card]:
    return [card for task, card in cards.items() if any(_gives(a, TASKS[task]) for a in analyzers)]


def _gives(analyzer: Analyzer, task: Task) -> bool:
    """A CT's scores come with its measurements, and a pair's only with those of a pair."""
    if analyzer.name in TASKS or "radiograph" in task.kinds:
        return analyzer.name == task.name
    return task.kinds != PAIR_KINDS or analyzer.series_needed > 1


def _score(task: Task, card: Card, route: Route) -> str:
    score = f"{task.title}, by the {card.evidence} model {card.name}."
    return f"no score is sent. Held back: {score}" if _is_held_back(card, route) else score


def _is_held_back(card: Card, route: Route) -> bool:
    return bool(route.send_to) and card.evidence is Evidence.RESEARCH and not route.may_send(card.name)


def _fate(config: Config, handling: DeliverySettings, route: Route, cards: Sequence[Card]) -> Iterator[str]:
    if not route.send_to:
        yield "Results stay in the data directory, because send_to names no peer."
        return
    if route.hold:
        yield f"Results for {destinations_text(config, route)} wait for `parenchyma studies release`."
    else:
        yield f"Results go to {destinations_text(config, route)}, into the study that they came from."
        if (days := handling.hold_older_than_days) != "never":
            age = counted(days, "day")
            yield f"Those of a study over {age} old, or undated, wait for `parenchyma studies release`."
    if route.notify_declined:
        yield "A study that is declined gets a page that says why."
    if any(_is_held_back(card, route) for card in cards):
        yield "To send research scores too, set research_scores to true, or to a list of model names."
