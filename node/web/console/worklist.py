"""The console's worklist: its search, filter and pages, and the node's health figures above it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Self
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response

from analyzers.input_checks import printable
from node.config.access import Role
from node.config.values import MB
from node.ledger import queues, search_index, worklist
from node.ledger.admin_actions import Action
from node.ledger.database import Transaction
from node.ledger.tables import StudyRow
from node.ledger.worklist import PageCursor, worklist_entries
from node.lifecycle import StudyState
from node.site import Site
from node.web.console.actions import BUTTONS, Button
from node.web.console.pages import ConsoleDep, ConsoleRequest, FormDep, redirect
from node.web.roles import requires
from node.web.sessions import Session

MAX_SEARCH_LENGTH = 200
FILTERS: Mapping[str, Sequence[StudyState]] = {
    "": (),
    "attention": [state for state in StudyState if state.needs_attention],
    "under-way": [state for state in StudyState if not (state.is_final or state.needs_attention)],
    **{state: [state] for state in StudyState},
}
PAGE_SIZE = 25
MAX_COUNT = 1000
LATE_SECONDS = 300  # a job or a delivery that has waited longer is highlighted
DAY_SECONDS = 86_400
# A row links to these actions. Working out exactly which apply would take many queries for each row.
_OF_A_DELIVERY = (Action.SEND, Action.CANCEL)
ROW_ACTIONS = {
    StudyState.HELD: (Action.RELEASE, *_OF_A_DELIVERY),
    StudyState.PARKED: (Action.RESEND, *_OF_A_DELIVERY),
    StudyState.STALLED: (Action.RESEND, *_OF_A_DELIVERY),
    StudyState.BLOCKED: (Action.CHOOSE,),
    StudyState.FAILED: (Action.ANALYSE,),
}

router = APIRouter()


@dataclass(frozen=True)
class WorklistFilter:
    """A state and a search text. The text may name a patient, so a URL has only its key in the session."""

    state: str = ""
    text: str = ""
    key: str = ""

    def __post_init__(self) -> None:
        if self.state not in FILTERS:
            raise HTTPException(400, "The link asks for a study state that does not exist.")

    @classmethod
    def from_search(cls, session: Session, state: str, text: str) -> Self:
        if not (text := printable(text).strip()[:MAX_SEARCH_LENGTH]):
            return cls(state)
        session.put("search", key := token_hex(6), note=text)
        return cls(state, text, key)

    def url(self, before: PageCursor | None = None) -> str:
        parameters = {"state": self.state, "search": self.key, "before": before}
        return f"/?{urlencode({name: value for name, value in parameters.items() if value})}".rstrip("?")

    def in_state(self, state: str) -> Self:
        return replace(self, state=state)

    def studies(
        self, ledger: Transaction, limit: int, before: PageCursor | None, *, backwards: bool = False
    ) -> Sequence[StudyRow]:
        """Return the studies after a cursor, or with `backwards` those up to it, nearest first."""
        where = [search_index.typed_clause(ledger, self.text)] if self.text else []
        where += [before.not_older() if backwards else before.older()] if before else []
        return worklist.latest_studies(
            ledger, limit, None, FILTERS[self.state], where, oldest_first=backwards
        )

    def newer_url(self, ledger: Transaction, before: PageCursor) -> str:
        newer = self.studies(ledger, PAGE_SIZE + 1, before, backwards=True)
        return self.url(PageCursor.of(newer[PAGE_SIZE]) if len(newer) > PAGE_SIZE else None)


@router.get("/")
@requires(Role.READ)
def show_worklist(console: ConsoleDep, state: str = "", search: str = "", before: str = "") -> Response:
    if (text := console.session.get("search", search) if search else "") is None:
        return redirect("/")  # the search is from an earlier sign-in, such as a bookmarked one
    selection, cursor = WorklistFilter(state, text, search), _parse_cursor(before)
    console.audit_once("searched", "The console's worklist" + ", by a text" * bool(selection.text))
    with console.site.ledger.read() as ledger:
        studies = selection.studies(ledger, PAGE_SIZE + 1, cursor)
        return console.page(
            "worklist",
            selection=selection,
            entries=worklist_entries(ledger, studies[:PAGE_SIZE]),
            newer=cursor and selection.newer_url(ledger, cursor),
            row_buttons={state: _row_buttons(console, state) for state in ROW_ACTIONS},
            older=selection.url(PageCursor.of(studies[PAGE_SIZE - 1])) if len(studies) > PAGE_SIZE else None,
            health=_health_figures(ledger, console.site),
            dicom=console.site.config.dicom,
            states=StudyState,
            limits={"count": MAX_COUNT, "late_seconds": LATE_SECONDS, "search": MAX_SEARCH_LENGTH},
        )


@router.post("/search")
@requires(Role.READ)
def search(console: ConsoleDep, form: FormDep) -> Response:
    return redirect(
        WorklistFilter.from_search(console.session, form.get("state", ""), form.get("text", "")).url()
    )


def _parse_cursor(before: str) -> PageCursor | None:
    try:
        return PageCursor.parse(before) if before else None
    except ValueError:
        raise HTTPException(400, "The link to this worklist page is malformed.") from None


def _row_buttons(console: ConsoleRequest, state: StudyState) -> dict[Action, Button]:
    config = console.site.config
    peers = sum(peer.can_be_called for peer in config.peers.values())
    is_possible = {
        Action.SEND: peers > (1 if state is StudyState.STALLED else 0),  # one peer is already being tried
        Action.CANCEL: state is not StudyState.HELD or bool(config.destinations),
        Action.RESEND: not console.site.data.pause_marker.exists(),
    }
    buttons = {action: BUTTONS[action] for action in ROW_ACTIONS[state] if is_possible.get(action, True)}
    return {action: button for action, button in buttons.items() if console.may(button.role)}


def _health_figures(ledger: Transaction, site: Site) -> dict[str, object]:
    attention, under_way = worklist.count_studies(
        ledger, (FILTERS["attention"], FILTERS["under-way"]), MAX_COUNT
    )
    return {
        "attention": attention,
        "under_way": under_way,
        "queue_wait_seconds": queues.queue_wait_seconds(ledger),
        "received": queues.count_received(ledger, DAY_SECONDS),
        "owed": queues.outbox_stats(ledger),
        "free_bytes": site.data.free_bytes(),
        "reserve_bytes": site.config.limits.reserve_mb * MB,
    }
