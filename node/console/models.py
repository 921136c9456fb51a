"""The models in service and those installed, with their cards."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter
from fastapi.responses import Response

from analyzers.models.card import Card
from analyzers.models.folder import ModelError, read_card
from analyzers.models.store import as_known_here, is_starter, known_models
from analyzers.models.tasks import TASKS
from node.config import Config, chosen_models
from node.console.visits import TheVisit
from node.routing.router import route_of
from node.wording.model_facts import facts_of

router = APIRouter()


class Model(NamedTuple):
    card: Card
    is_starter: bool
    is_in_service: bool
    is_sent: bool  # under any rule
    facts: Sequence[tuple[str, str]]


@router.get("/models")
def show_models(visit: TheVisit) -> Response:
    config, models, faults = visit.site.config, [], []
    chosen = chosen_models(config)
    for folder in dict.fromkeys([*filter(None, chosen.values()), *known_models().values()]):
        try:
            models.append(_model(folder, folder in chosen.values(), config))
        except ModelError as error:
            faults.append(str(error))
    unscored = [TASKS[task] for task, folder in chosen.items() if not folder]
    return visit.page("models", models=models, faults=faults, tasks=TASKS, unscored=unscored)


def _model(folder: Path, is_in_service: bool, config: Config) -> Model:
    card = as_known_here(read_card(folder))
    routes = [route_of(config, rule.name) for rule in config.rules] or [route_of(config, None)]
    is_sent = any(
        route.send_to and route.may_send(None if card.validation else card.name) for route in routes
    )
    return Model(card, is_starter(folder), is_in_service, is_sent, list(facts_of(card)))
