"""Which studies the worklist shows, and the export holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Self
from urllib.parse import urlencode

from fastapi import HTTPException

from analyzers.input_checks import printable
from node.ledger import lookup, worklist
from node.ledger.database import Transaction
from node.ledger.study_states import StudyState
from node.ledger.tables import StudyRow
from node.ledger.worklist import Place
from node.web.sessions import Session

LONGEST_SEARCH = 200
FILTERS: Mapping[str, Sequence[StudyState]] = {
    "": (),
    "attention": [state for state in StudyState if state.needs_attention],
    "under-way": [state for state in StudyState if not state.is_final],
    **{state: [state] for state in StudyState},
}


class ForgottenSearchError(HTTPException):
    def __init__(self) -> None:
        super().__init__(410, "A search lasts only as long as the sign-in that made it. Search again.")


@dataclass(frozen=True)
class Selection:
    """A search names a patient, so the session keeps its text and a URL holds only a key to it."""

    state: str = ""
    text: str = ""
    key: str = ""

    def __post_init__(self) -> None:
        if self.state not in FILTERS:
            raise HTTPException(400, "No study can be in that state.")

    @classmethod
    def typed(cls, session: Session, state: str, text: str) -> Self:
        if not (text := printable(text).strip()[:LONGEST_SEARCH]):
            return cls(state)
        session.keep("search", key := token_hex(6), note=text)
        return cls(state, text, key)

    @classmethod
    def linked(cls, session: Session, parameters: Mapping[str, str]) -> Self:
        key = parameters.get("search", "")
        text = session.recall("search", key) if key else ""
        if text is None:
            raise ForgottenSearchError
        return cls(parameters.get("state", ""), text, key)

    def url(self, before: Place | None = None) -> str:
        parameters = {"state": self.state, "search": self.key, "before": before}
        return f"/?{urlencode({name: value for name, value in parameters.items() if value})}".rstrip("?")

    def in_state(self, state: str) -> Self:
        return replace(self, state=state)

    def studies(self, ledger: Transaction, limit: int, before: Place | None) -> Sequence[StudyRow]:
        where = [lookup.matching(ledger, self.text)] if self.text else []
        where += [before.older()] if before else []
        return worklist.latest(ledger, limit, None, FILTERS[self.state], where)
