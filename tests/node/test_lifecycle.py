"""The transition table, the ledger that applies it, and the diagrams that show it."""

import ast
import re
from pathlib import Path

import pytest
from sqlalchemy import select

from node.ledger.tables import JobRow
from node.lifecycle import (
    TRANSITIONS,
    DeliveryState,
    Event,
    FetchState,
    JobState,
    Reason,
    ResultState,
    TransitionError,
    allows,
)
from tests.node.tiny import make_pair

ROOT = Path(__file__).parents[2]
FIRST_STATES = {
    JobState: {"settling"},
    ResultState: {"current", "withheld"},
    DeliveryState: {"held", "held back", "pending", "parked"},
    FetchState: {"wanted"},
}


def arrows(states):
    return {
        (source, transition.target, event)
        for event, transition in TRANSITIONS.items()
        for source in transition.sources
        if isinstance(source, states)
    }


@pytest.mark.parametrize("states", FIRST_STATES)
def test_every_state_can_be_reached(states):
    reached = set(FIRST_STATES[states])
    for _ in states:
        reached |= {target for source, target, _ in arrows(states) if source in reached}
    assert reached == set(states)


def test_every_event_has_a_transition_and_is_applied_somewhere():
    source = "".join(path.read_text() for path in ROOT.glob("node/*/**/*.py"))
    assert (
        set(TRANSITIONS) == set(Event) == {Event[name] for name in re.findall(r"\bEvent\.([A-Z_]+)", source)}
    )


def test_an_event_of_one_kind_of_row_is_not_allowed_in_a_state_of_the_same_name():
    assert allows(DeliveryState.CANCELLED, Event.STORED)
    assert not allows(JobState.CANCELLED, Event.STORED)


def test_the_ledger_refuses_an_event_that_the_table_does_not_allow_and_changes_nothing(bench, uid):
    def commit_unclaimed(ledger):
        ledger.apply(job := ledger.scalar(select(JobRow)), Event.SETTLED)
        ledger.apply(job, Event.RESULTS_RECORDED)

    bench.receive(make_pair(uid))
    with pytest.raises(TransitionError, match=r"RESULTS_RECORDED.*queued"):
        bench.do(commit_unclaimed)
    assert bench.report(uid).state == "settling"


def test_only_the_transaction_changes_a_state_or_marks_a_study_as_changed():
    columns, writers = {"state", "commitment", "changed_at"}, set()
    for path in (path for path in ROOT.glob("node/**/*.py") if "migrations" not in path.parts):
        for node in ast.walk(ast.parse(path.read_text())):
            is_set = (
                isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in columns
            )
            is_update = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "values"
            if (is_set and getattr(node.value, "id", "") != "self") or (
                is_update and columns & {keyword.arg for keyword in node.keywords}
            ):
                writers.add(path.relative_to(ROOT).as_posix())
    assert writers == {"node/ledger/database.py"}


@pytest.mark.parametrize("states", [JobState, ResultState, DeliveryState])
def test_the_diagram_in_the_architecture_page_shows_the_table(states):
    page = (ROOT / "docs" / "architecture.md").read_text()
    diagram = page.partition(f"%% {states.__name__}\n")[2].partition("```")[0]
    drawn = {
        (source.replace("_", " "), target.replace("_", " "), Event[event])
        for source, target, events in re.findall(r"(\w+) --> (\w+): (.+)", diagram)
        for event in events.split(", ")
    }
    assert drawn == {arrow for arrow in arrows(states) if arrow[0] != arrow[1]}
    assert {name.replace("_", " ") for name in re.findall(r"\[\*\] --> (\w+)", diagram)} == FIRST_STATES[
        states
    ]


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_a_sentence_and_fits_its_column(reason):
    sentence, code = reason.explain(version=2, analyzer="copd_prm", why="A reason.", peer="pacs")
    assert (sentence.endswith("."), code, len(code) <= 16) == (True, reason, True)
