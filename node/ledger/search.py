"""The queries behind QIDO-RS and WADO-RS: find studies, and list the objects that may be retrieved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Select, SQLColumnExpression, case, exists, func, select, union_all
from sqlalchemy.orm import aliased

from node.config import Config
from node.ledger import search_index
from node.ledger.database import Transaction
from node.ledger.matching import Clause, Column, Match, NameMatch, NumberMatch, RangeMatch, WildcardMatch
from node.ledger.results import may_be_shown
from node.ledger.tables import InstanceRow, ObjectRow, PatientRow, ResultRow, SeriesRow, StudyRow

Criteria = Mapping[str, Match]  # by DICOM keyword

STUDY_COLUMNS = {
    "StudyInstanceUID": "uid",
    "StudyDate": "date",
    "StudyTime": "time",
    "AccessionNumber": "accession_number",
    "StudyID": "dicom_study_id",
    "StudyDescription": "description",
    "ReferringPhysicianName": "referring_physician",
}
PATIENT_COLUMNS = {
    "PatientName": "name",
    "PatientID": "patient_id",
    "IssuerOfPatientID": "issuer",
    "PatientBirthDate": "birth_date",
    "PatientSex": "sex",
}
MAX_SERIES_OF_RARE_MODALITY = 200
_OBJECT_MODALITY = case({"sr": "SR", "seg": "SEG"}, value=ObjectRow.kind, else_="OT")
_HAS_IMAGES = exists().where(InstanceRow.study_id == StudyRow.id).correlate(StudyRow)  # False once purged
_IS_VISIBLE = StudyRow.conflict.is_(None) & _HAS_IMAGES


@dataclass(frozen=True)
class FoundStudy:
    id: int
    attributes: Mapping[str, str]  # by DICOM keyword


class SeriesSize(NamedTuple):
    modality: str
    instances: int


class StoredObject(NamedTuple):
    series_uid: str
    modality: str
    sop_instance_uid: str
    sop_class_uid: str
    path: str


def find_studies(
    ledger: Transaction, config: Config, criteria: Criteria, offset: int, limit: int
) -> list[FoundStudy]:
    """Return studies in a stable order. Of series and instance keys, only Modality and UIDs count here."""
    columns = (getattr(StudyRow, column) for column in STUDY_COLUMNS.values())
    clauses = _study_clauses(criteria) + _series_and_instance_clauses(ledger, config, criteria)
    clauses += [search_index.candidates_clause(ledger, each) for each in _infix_patterns(criteria).values()]
    found = select(StudyRow.id, *columns).where(*clauses)
    if criteria.keys() & PATIENT_COLUMNS:
        found = found.join(PatientRow).where(*_patient_clauses(criteria))
    found = found.where(_IS_VISIBLE).order_by(*_order(criteria))
    rows = ledger.execute(found.offset(offset).limit(limit)).all()
    patients = _patient_attributes(ledger, [study_id for study_id, *_ in rows])
    return [
        FoundStudy(study_id, dict(zip(STUDY_COLUMNS, values, strict=True)) | patients[study_id])
        for study_id, *values in rows
    ]


def series_sizes(ledger: Transaction, config: Config, ids: Sequence[int]) -> dict[int, list[SeriesSize]]:
    """Return the modality and the number of retrievable instances of each series, by study ID."""
    images = select(
        SeriesRow.study_id, SeriesRow.modality, func.count(InstanceRow.sop_instance_uid.distinct())
    )
    images = images.join(InstanceRow).where(SeriesRow.study_id.in_(ids))
    objects = _select_result_objects(config, ResultRow.study_id, func.min(_OBJECT_MODALITY), func.count())
    objects = objects.where(ResultRow.study_id.in_(ids))
    series_key = (ResultRow.study_id, ObjectRow.series_uid)
    found: dict[int, list[SeriesSize]] = defaultdict(list)
    for series in (
        images.group_by(SeriesRow.study_id, SeriesRow.id).order_by(SeriesRow.study_id, SeriesRow.id),
        objects.group_by(*series_key).order_by(*series_key),
    ):
        for study_id, modality, count in ledger.execute(series):
            found[study_id].append(SeriesSize(modality, count))
    return found


def stored_objects(
    ledger: Transaction,
    config: Config,
    study_uid: str,
    series_uid: str | None = None,
    sop_instance_uid: str | None = None,
) -> list[StoredObject]:
    """Return images in order of arrival, then result objects. Of two images with one UID, keep the later."""
    of_image = (SeriesRow.uid, SeriesRow.modality, InstanceRow.sop_instance_uid, InstanceRow.sop_class_uid)
    of_object = (ObjectRow.series_uid, _OBJECT_MODALITY, ObjectRow.sop_instance_uid, ObjectRow.sop_class_uid)
    images = select(*of_image, InstanceRow.path).join_from(SeriesRow, InstanceRow)
    images = images.join(StudyRow, StudyRow.id == SeriesRow.study_id).order_by(InstanceRow.id)
    found: dict[tuple[str, str], StoredObject] = {}
    for source in (images, _select_result_objects(config, *of_object, ObjectRow.path).order_by(ObjectRow.id)):
        series, _, instance, *_ = source.selected_columns
        named = [column == uid for column, uid in ((series, series_uid), (instance, sop_instance_uid)) if uid]
        for row in ledger.execute(source.where(StudyRow.uid == study_uid, _IS_VISIBLE, *named)):
            stored = StoredObject(*row)
            found[stored.series_uid, stored.sop_instance_uid] = stored
    return list(found.values())


def _select_result_objects(config: Config, *columns: SQLColumnExpression[Any]) -> Select[*tuple[Any, ...]]:
    joined = select(*columns).select_from(ObjectRow).join(ObjectRow.result).join(ResultRow.study)
    return joined.where(may_be_shown(config))


def _clause(match: Match, column: Column) -> Clause:
    assert not isinstance(match, NumberMatch)  # numbers are matched only in files
    return match.clause(column)


def _study_clauses(criteria: Criteria) -> list[Clause]:
    clauses = {
        key: _clause(criteria[key], getattr(StudyRow, column))
        for key, column in STUDY_COLUMNS.items()
        if key in criteria
    }
    dates, times = criteria.get("StudyDate"), criteria.get("StudyTime")
    if isinstance(dates, RangeMatch) and isinstance(times, RangeMatch) and times.is_range:
        clauses["StudyTime"] = dates.clause_with(times, StudyRow.date, StudyRow.time)
    return list(clauses.values())


def _patient_clauses(criteria: Criteria) -> list[Clause]:
    """A study can have several spellings of its patient. Join only the first that matches."""
    earlier = aliased(PatientRow)
    is_repeat = exists().where(earlier.id < PatientRow.id, earlier.study_id == PatientRow.study_id)
    is_repeat = is_repeat.where(*_patient_matches(criteria, earlier, indexed=False))
    return [*_patient_matches(criteria, PatientRow), ~is_repeat]


def _patient_matches(criteria: Criteria, row: type[PatientRow], *, indexed: bool = True) -> list[Clause]:
    """Without `indexed`, an empty string is appended to each column, so that its index is not used."""
    clauses = []
    for key in sorted(criteria.keys() & PATIENT_COLUMNS):
        match = criteria[key]
        column = row.folded_name if isinstance(match, NameMatch) else getattr(row, PATIENT_COLUMNS[key])
        column = column if indexed else column.concat("")
        clauses.append(
            match.folded_clause(column) if isinstance(match, NameMatch) else _clause(match, column)
        )
    return clauses


def _series_and_instance_clauses(ledger: Transaction, config: Config, criteria: Criteria) -> list[Clause]:
    clauses = []
    for key in sorted(criteria.keys() & {"ModalitiesInStudy", "Modality"}):
        clauses += [_has_modality(config, criteria[key]), *_rare_modality_clauses(ledger, criteria[key])]
    for key, image, column, object_column in (
        ("SeriesInstanceUID", SeriesRow, SeriesRow.uid, ObjectRow.series_uid),
        ("SOPInstanceUID", InstanceRow, InstanceRow.sop_instance_uid, ObjectRow.sop_instance_uid),
    ):
        if match := criteria.get(key):
            images = select(image.study_id).where(_clause(match, column))
            objects = select(ResultRow.study_id).join(ResultRow.objects).where(_clause(match, object_column))
            clauses.append(StudyRow.id.in_(union_all(images, objects)))
    return clauses


def _has_modality(config: Config, match: Match) -> Clause:
    images = select(SeriesRow.id).join(InstanceRow).where(SeriesRow.study_id == StudyRow.id)
    objects = select(ObjectRow.id).join(ObjectRow.result).where(ResultRow.study_id == StudyRow.id)
    objects = objects.where(_clause(match, _OBJECT_MODALITY), may_be_shown(config))
    unindexed = SeriesRow.modality.concat("")  # or SQLite may scan that index once for each study
    return images.where(_clause(match, unindexed)).exists() | objects.exists()


def _rare_modality_clauses(ledger: Transaction, modality: Match) -> list[Clause]:
    """List the studies of a rare modality by ID. Otherwise the query would test every study."""
    if not isinstance(modality, WildcardMatch) or any(map(modality.matches, ("SR", "SEG", "OT"))):
        return []  # result objects have these modalities, but no SeriesRow
    series = select(SeriesRow.study_id).where(_clause(modality, SeriesRow.modality))
    study_ids = ledger.scalars(series.limit(MAX_SERIES_OF_RARE_MODALITY + 1)).all()
    return [StudyRow.id.in_(study_ids)] if len(study_ids) <= MAX_SERIES_OF_RARE_MODALITY else []


def _infix_patterns(criteria: Criteria) -> dict[str, Sequence[str]]:
    """Return the patterns that the column's own index cannot serve, since one begins with a wildcard."""
    found: dict[str, Sequence[str]] = {}
    for key in ("AccessionNumber", "PatientID", "PatientName"):
        if isinstance(match := criteria.get(key), WildcardMatch | NameMatch):
            found[key] = match.patterns if isinstance(match, WildcardMatch) else [match.pattern]
    return {key: patterns for key, patterns in found.items() if any(p[:1] in "*?" for p in patterns)}


def _order(criteria: Criteria) -> Sequence[SQLColumnExpression[Any]]:
    """Order by the index that finds the studies, so that a page costs the same however many match."""
    indexed = criteria.keys() - _infix_patterns(criteria).keys()
    if "AccessionNumber" in indexed:
        return StudyRow.accession_number, StudyRow.id
    if "PatientID" in indexed:
        return PatientRow.patient_id, PatientRow.id
    if "PatientName" in indexed:
        return PatientRow.folded_name, PatientRow.id
    return StudyRow.date.desc(), StudyRow.id.desc()


def _patient_attributes(ledger: Transaction, study_ids: Sequence[int]) -> dict[int, dict[str, str]]:
    """Take each attribute from the first patient row that has it. A study whose rows conflict is hidden."""
    columns = (getattr(PatientRow, column) for column in PATIENT_COLUMNS.values())
    rows = select(PatientRow.study_id, *columns).where(PatientRow.study_id.in_(study_ids))
    patients = {study_id: dict.fromkeys(PATIENT_COLUMNS, "") for study_id in study_ids}
    for study_id, *values in ledger.execute(rows.order_by(PatientRow.study_id, PatientRow.id)):
        for key, value in zip(PATIENT_COLUMNS, values, strict=True):
            patients[study_id][key] = patients[study_id][key] or value
    return patients
