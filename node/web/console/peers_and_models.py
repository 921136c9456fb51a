"""The config's peers, each with an echo button."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response

from analyzers.models.card import Card
from analyzers.models.description import describe_card
from analyzers.models.store import ModelError, is_starter, known_models, read_card, without_foreign_validation
from analyzers.models.tasks import TASKS
from node.config import Config, chosen_models
from node.config.peers import WebPeer
from node.delivery.probe import probe
from node.ledger import queues
from node.routing.router import route_of
from node.web.console.pages import Fields, TheVisit, go_to

router = APIRouter()


@router.get("/peers")
def show_peers(visit: TheVisit) -> Response:
    config = visit.site.config
    with visit.site.ledger.read() as ledger:
        owed = queues.outbox_stats(ledger)
    return visit.page(
        "peers",
        config=config,
        owed=owed,
        echoed=visit.session.take("echoed"),  # the keyboard goes on from its button
        over_web={name for name, peer in config.peers.items() if isinstance(peer, WebPeer)},
        echoes={
            name: visit.session.recall("echo", name, peer.location) for name, peer in config.peers.items()
        },
    )


@router.post("/peers/echo")
def echo(visit: TheVisit, fields: Fields) -> Response:
    config, name = visit.site.config, fields.get("peer", "")
    if not (peer := config.peers.get(name)):
        raise HTTPException(404, "The config has no such peer.")
    visit.session.keep("echo", name, peer.location, note=(probe(config, peer), datetime.now(UTC)))
    visit.session.keep("echoed", note=name)
    return go_to("/peers")


# MERGED: The models in service and those installed, with their cards.


class ModelEntry(NamedTuple):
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


def _model(folder: Path, is_in_service: bool, config: Config) -> ModelEntry:
    card = without_foreign_validation(read_card(folder))
    routes = [route_of(config, rule.name) for rule in config.rules] or [route_of(config, None)]
    is_sent = any(
        route.send_to and route.may_send(None if card.validation else card.name) for route in routes
    )
    return ModelEntry(card, is_starter(folder), is_in_service, is_sent, list(describe_card(card)))
