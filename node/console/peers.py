"""The config's peers, each with an echo button."""

from datetime import UTC, datetime

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response

from node.config.peers import WebPeer
from node.console.pages import go_to
from node.console.visits import Fields, TheVisit
from node.delivery.probe import probe
from node.ledger import vitals

router = APIRouter()


@router.get("/peers")
def show_peers(visit: TheVisit) -> Response:
    config = visit.site.config
    with visit.site.ledger.read() as ledger:
        owed = vitals.owed(ledger)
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
