"""The Peers page, with its echo buttons, and the Models page, with each model's card."""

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
from node.config import chosen_models
from node.config.access import Role
from node.config.peers import WebPeer
from node.delivery.probe import probe
from node.ledger import queues
from node.routing.router import route_of
from node.site import Site
from node.web.console.pages import ConsoleDep, FormDep, redirect
from node.web.roles import requires

router = APIRouter()


@router.get("/peers")
@requires(Role.READ)
def show_peers(console: ConsoleDep) -> Response:
    config = console.site.config
    with console.site.ledger.read() as ledger:
        owed = queues.outbox_stats(ledger)
        errors = {name: queues.last_error(ledger, name) for name in config.peers}
    return console.page(
        "peers",
        config=config,
        owed=owed,
        errors=errors,
        echoed=console.session.pop("echoed"),  # this peer's button keeps the keyboard focus
        web_peers={name for name, peer in config.peers.items() if isinstance(peer, WebPeer)},
        echoes={
            name: console.session.get("echo", name, peer.location) for name, peer in config.peers.items()
        },
    )


@router.post("/peers/echo")
@requires(Role.OPERATE)
def echo(console: ConsoleDep, form: FormDep) -> Response:
    config, name = console.site.config, form.get("peer", "")
    if not (peer := config.peers.get(name)):
        raise HTTPException(404, "The config has no peer of that name.")
    console.session.put("echo", name, peer.location, note=(probe(config, peer), datetime.now(UTC)))
    console.session.put("echoed", note=name)
    return redirect("/peers")


class ModelEntry(NamedTuple):
    card: Card
    is_starter: bool
    is_chosen: bool  # for its task
    is_run: bool  # at least one rule runs an analyzer that uses it
    is_sent: bool  # at least one rule lets its scores be sent
    facts: Sequence[tuple[str, str]]


@router.get("/models")
@requires(Role.READ)
def show_models(console: ConsoleDep) -> Response:
    config, models, errors = console.site.config, [], []
    chosen = chosen_models(config)
    for folder in dict.fromkeys([*filter(None, chosen.values()), *known_models().values()]):
        try:
            models.append(_model_entry(folder, folder in chosen.values(), console.site))
        except ModelError as error:
            errors.append(str(error))
    tasks_without_model = [TASKS[task] for task, folder in chosen.items() if not folder]
    return console.page(
        "models", models=models, errors=errors, tasks=TASKS, tasks_without_model=tasks_without_model
    )


def _model_entry(folder: Path, is_chosen: bool, site: Site) -> ModelEntry:
    card, config = without_foreign_validation(read_card(folder)), site.config
    users = [analyzer.name for analyzer in site.analyzers if card.task in getattr(analyzer, "tasks", ())]
    rules = [rule.name for rule in config.rules if any(map(rule.runs, users))]
    routes = [route_of(config, rule) for rule in (rules if config.rules else [None]) if users]
    is_sent = any(
        route.send_to and route.may_send(None if card.validation else card.name) for route in routes
    )
    return ModelEntry(card, is_starter(folder), is_chosen, bool(routes), is_sent, list(describe_card(card)))
