"""Keeps each study's comparison in step with its patient's results.

A comparison is a result whose sources are other results. `results.IS_VALID` is false for it as soon as
one of them is in doubt, so it is not sent meanwhile. Each study stores a digest of the results that it was
last compared with, and the review of any of the patient's studies finds those whose digests are out of date.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from sqlalchemy import func, select
from sqlalchemy.orm import contains_eager

from analyzers.results import Status
from analyzers.visits import MAX_STUDIES_PER_ID, Visit, is_linkable_id
from node.assignments import EarlierResult, NewResult, Provenance, ResultContent, WrittenObject, digest_of
from node.config import Config
from node.ledger import identity, recording, results
from node.ledger.database import Transaction
from node.ledger.results import HAS_INVALID_SOURCE, IS_VALID
from node.ledger.tables import DiscardRow, JobRow, PatientRow, ResultRow, ResultSourceRow, StudyRow
from node.lifecycle import LIVE_JOB_STATES, VALID_OR_FLAGGED, Reason, ResultState
from node.routing.router import Route, hold_if_old, route_of

HELD_IS_LEFT_OUT = "An earlier CT result of this patient is held. No comparison uses it until it is released."


@dataclass(frozen=True)
class PatientVisits:
    rows: Sequence[ResultRow]  # the valid results that have a visit; none if too many share the patient ID
    busy_since: str | None  # the earliest date of the patient's studies that have an unfinished job

    def must_wait(self, study: StudyRow) -> bool:
        """Waiting for an earlier study's job avoids a comparison that would be replaced a minute later."""
        return bool(study.conflict) or (self.busy_since is not None and self.busy_since <= study.date)

    def digest(self, study: StudyRow) -> str:
        visits = [(_key(row), row.fingerprint, row.is_unreleased) for row in self.rows]
        return digest_of([study.revision, self.must_wait(study), visits])


@dataclass(frozen=True)
class PendingComparison:
    """What a study's comparison is to be made from, as plain values for use outside the transaction."""

    digest: str
    visits: Mapping[str, Visit] = field(compare=False)  # by their results' keys
    headers: Mapping[str, bytes]  # of the study's own results, by key
    known: Collection[str]  # the fingerprints that need no new objects
    replaces: EarlierResult | None
    version: int


@dataclass(frozen=True)
class MadeComparison:
    analyzer: str
    content: ResultContent
    sources: Sequence[str]  # keys of `PendingComparison.visits`, with the study's own last
    objects: tuple[WrittenObject, ...] = ()

    @property
    def fingerprint(self) -> str:
        return digest_of([self.content.status, self.content.reason, self.sources])


def patient_id_of(ledger: Transaction, study: StudyRow) -> str:
    return max((row.patient_id for row in identity.patient_rows(ledger, study)), default="")


def visits_of(ledger: Transaction, patient_id: str) -> PatientVisits:
    """The cost does not grow with the ledger, even if thousands of anonymised studies share the ID."""
    valid = select(ResultRow).filter_by(patient_id=patient_id, is_comparison=False).join(ResultRow.study)
    valid = valid.where(IS_VALID).limit(MAX_STUDIES_PER_ID + 1)
    rows = ledger.scalars(valid.options(contains_eager(ResultRow.study))).all()
    if len(rows) > MAX_STUDIES_PER_ID or not is_linkable_id(patient_id):
        return PatientVisits((), None)
    busy = select(func.min(StudyRow.date)).join(PatientRow).join(JobRow)
    busy_since = ledger.scalar(
        busy.where(PatientRow.patient_id == patient_id, JobRow.state.in_(LIVE_JOB_STATES))
    )
    return PatientVisits(sorted(rows, key=lambda row: row.id), busy_since)


def review(ledger: Transaction, study: StudyRow, rows: Sequence[ResultRow]) -> PendingComparison | None:
    """Return the comparison that a study with these results is due, and mark its patient's other studies."""
    visits_under = cache(partial(visits_of, ledger))
    for other in _related_studies(ledger, study):
        if other.compared_digest != visits_under(patient_id_of(ledger, other)).digest(other):
            ledger.touch_study(other.id)
    if not any(row.patient_id is not None for row in rows):
        return None
    patient = visits_under(patient_id_of(ledger, study))
    if (digest := patient.digest(study)) == study.compared_digest:
        return None
    earlier = [row for row in rows if row.is_comparison]
    if patient.must_wait(study):
        for row in earlier:
            if any(source.state.is_taken_back for source in row.sources):
                results.invalidate(ledger, row, Reason.SOURCE_INVALID)
    elif earlier or any(row.study is not study for row in patient.rows):
        return _pending(ledger, study, patient, earlier)
    study.compared_digest = digest
    return None


def _pending(
    ledger: Transaction, study: StudyRow, patient: PatientVisits, earlier: Sequence[ResultRow]
) -> PendingComparison:
    retracted = {source for row in earlier if row.state is ResultState.RETRACTED for source in row.sources}
    own = [row for row in patient.rows if row.study is study and row not in retracted]
    # While the study's own result is held, the comparison is only for the console, which shows held results.
    may_use_held = all(row.is_unreleased for row in own)
    others = [r for r in patient.rows if r.study is not study and (may_use_held or not r.is_unreleased)]
    if not may_use_held and any(r.is_unreleased and r.study.date < study.date for r in patient.rows):
        ledger.note_once(study, HELD_IS_LEFT_OUT, "node")
    offered = [e for e in results.earlier_results(ledger, study, comparisons=True) if e.was_offered]
    return PendingComparison(
        patient.digest(study),
        {_key(row): Visit.from_json(row.visit or {}) for row in (*others, *own)},
        {_key(row): row.header or identity.current_header(ledger, study) for row in own},
        {row.fingerprint for row in earlier if row.state in VALID_OR_FLAGGED},
        offered[-1] if offered else None,
        (offered[-1].version if offered else identity.copied_results(ledger, study).version) + 1,
    )


def record(
    ledger: Transaction, study: StudyRow, due: PendingComparison, made: MadeComparison | None, config: Config
) -> None:
    """Confirm, replace or withdraw the study's comparison. `review` must have returned `due` just now."""
    study.compared_digest, is_new = due.digest, made is not None
    for row in (row for row in results.of_study(ledger, study) if row.is_comparison):
        if made and row.fingerprint == made.fingerprint and row.state in VALID_OR_FLAGGED:
            results.confirm(ledger, row)
            is_new = False
        elif row.version is None:
            ledger.delete(row)
        else:
            is_wrong = ledger.scalar(select(ResultRow).where(ResultRow.id == row.id, HAS_INVALID_SOURCE))
            results.invalidate(ledger, row, Reason.SOURCE_INVALID if is_wrong else Reason.VISITS_CHANGED)
    if made and is_new:
        by_key = {_key(row): row for row in visits_of(ledger, patient_id_of(ledger, study)).rows}
        *_, own = sources = [by_key[key] for key in made.sources]
        # With the series of its own result, it is among the results that a PACS may copy along with them.
        content = replace(made.content, inputs=own.inputs)
        provenance = Provenance(made.analyzer, made.analyzer, own.identity, frozenset(), made.fingerprint)
        new = NewResult(
            content, provenance, _route(ledger, sources, config), own.header, objects=made.objects
        )
        if content.status is Status.DONE:
            new = replace(new, version=due.version, replaces_id=due.replaces.id if due.replaces else None)
        recording.record_comparison(ledger, study, new, sources, config)


def _route(ledger: Transaction, sources: Sequence[ResultRow], config: Config) -> Route:
    """Follow the rule of the study's own result, but send no visit's figures where its rule would not."""
    *others, own = sources
    route = hold_if_old(replace(route_of(config, own.rule), notify_declined=False), config, [own.study.date])
    for row in others:
        theirs = route_of(config, row.rule)
        if row.rule in {rule.name for rule in config.rules} - {own.rule}:
            route = replace(route, barred=route.barred | (config.peers.keys() - set(theirs.send_to)))
        if row.is_prior_only and theirs.hold:  # nobody is asked to release the prior itself
            route = replace(route, hold=True, holds_new_versions=True)
    if barred_here := ", ".join(name for name in route.send_to if name in route.barred):
        why = f"No comparison goes to {barred_here}, because an earlier study's rule sends nothing there."
        ledger.note_once(own.study, why, "node")
    return route


def erase_figures(ledger: Transaction, study: StudyRow) -> None:
    """Before a study is deleted, empty the comparisons that used it, keeping what a withdrawal needs."""
    for other in _related_studies(ledger, study):
        ledger.touch_study(other.id)
    for row in made_from(ledger, study):
        ledger.touch_study(row.study_id)
        if row.version is None:
            ledger.delete(row)
            continue
        results.invalidate(ledger, row, Reason.SOURCE_DELETED)
        row.measurements, row.warnings, row.fingerprint = {}, [], ""
        row.legend = {"title": row.legend["title"]}
        for obj in (obj for obj in row.objects if not obj.is_purged):
            ledger.add(DiscardRow(path=obj.path))
            obj.is_purged = True
    ledger.flush()


def made_from(ledger: Transaction, study: StudyRow) -> Sequence[ResultRow]:
    """Return other studies' comparisons, in any state, that used a result of this study."""
    own = select(ResultRow.id).filter_by(study_id=study.id).correlate(None)
    users = select(ResultSourceRow.result_id).where(ResultSourceRow.source_id.in_(own))
    return ledger.scalars(
        select(ResultRow).where(ResultRow.id.in_(users), ResultRow.study_id != study.id)
    ).all()


def _related_studies(ledger: Transaction, study: StudyRow) -> set[StudyRow]:
    """Return the studies with a visit or a comparison under any patient ID that this study has or had."""
    ids = {patient.id for patient in identity.all_patients(ledger, study)}
    ids.update(ledger.scalars(select(ResultRow.patient_id).filter_by(study_id=study.id)))
    found: set[StudyRow] = set()
    for patient_id in filter(is_linkable_id, filter(None, ids)):
        current = select(ResultRow).filter_by(patient_id=patient_id, state=ResultState.CURRENT)
        compared = ledger.scalars(current.filter_by(is_comparison=True)).all()
        found.update(row.study for row in (*compared, *visits_of(ledger, patient_id).rows))
    return found - {study}


def _key(row: ResultRow) -> str:
    """SQLite reuses the ids of deleted rows, so a result is identified by its time as well."""
    return f"{row.id} {row.created_at.isoformat()}"
