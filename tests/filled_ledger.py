"""A ledger as years of work leave it, made in bulk. Its rows name files that do not exist.

A hundred studies come each day, up to LAST_DAY. Study n, counted back from the latest, is the same in a
ledger of any size, so one search finds the same studies in a small ledger and a large one.
"""

import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from itertools import count

from pydicom import uid
from sqlalchemy import func, insert, select

from node.ledger.search_index import terms_of
from node.ledger.tables import SCHEMA
from node.ledger.transfer import advance_id_sequences

LAST_DAY = datetime(2025, 12, 31, 23, tzinfo=UTC)
STUDIES_A_DAY, CT_EVERY, CT_SLICES = 100, 20, 100
SURNAMES = ("Smith", "Müller", "García", "Nguyen", "Okafor", "Kowalski", "Tanaka", "Rossi")
RESULT_CLASSES = {
    "sr": uid.ComprehensiveSRStorage,
    "capture": uid.SecondaryCaptureImageStorage,
    "seg": uid.SegmentationStorage,
}


def fill(ledger, studies, shared_id=None):
    """Add finished studies: a CT pair among every twenty, and otherwise a radiograph in two views.

    With `shared_id`, every study counts as a visit, and a quarter of them have that patient ID.
    """
    with ledger.write() as transaction:
        connection, tables = transaction.connection(), SCHEMA.sorted_tables
        rows = _Rows({t.name: connection.scalar(select(func.max(t.c.id))) or 0 for t in tables})
        for number in reversed(range(studies)):
            _add_study(rows, number, shared_id)
            if number % 1000 == 0:
                for table in tables:
                    if batch := rows.waiting.pop(table.name, None):
                        connection.execute(insert(table), batch)
        advance_id_sequences(connection)


def identity(number):
    """Return what study `number` can be found by, under its DICOM keywords."""
    draw, moment = random.Random(number), _moment(number)
    return {
        "StudyInstanceUID": _uid(draw),
        "AccessionNumber": f"A{draw.getrandbits(40):013}",
        "PatientID": f"{draw.getrandbits(30):010}",
        "PatientName": f"{draw.choice(SURNAMES)}^{''.join(draw.choices('AEIOULMNRST', k=7)).title()}",
        "PatientBirthDate": f"{LAST_DAY - timedelta(days=draw.randrange(7000, 33000)):%Y%m%d}",
        "StudyDate": f"{moment:%Y%m%d}",
        "StudyTime": f"{moment:%H%M%S}",
    }


class _Rows:
    def __init__(self, last_ids):
        self.waiting, self._ids = (
            defaultdict(list),
            {name: count(last + 1) for name, last in last_ids.items()},
        )

    def add(self, table, **values):
        self.waiting[table].append(values | {"id": (row_id := next(self._ids[table]))})
        return row_id


def _moment(number):
    return LAST_DAY - timedelta(days=number / STUDIES_A_DAY)


def _uid(draw):
    return f"2.25.{draw.getrandbits(120)}"


def _add_study(rows, number, shared_id):
    tags, at, is_ct = identity(number), _moment(number), number % CT_EVERY == 0
    if shared_id and number % 4 == 0:
        tags["PatientID"] = shared_id
    draw, name = random.Random(f"files {number}"), tags["PatientName"]
    study_id = rows.add(
        "studies", uid=tags["StudyInstanceUID"], accession_number=tags["AccessionNumber"],
        date=tags["StudyDate"], time=tags["StudyTime"], description="CT chest" if is_ct else "XR chest",
        dicom_study_id=str(number), referring_physician=f"{draw.choice(SURNAMES)}^Dr",
        first_received_at=at, last_received_at=at, revision=1, state="done",
    )  # fmt: skip
    patient_id = rows.add(
        "patients", study_id=study_id, patient_id=tags["PatientID"], issuer="", name=name,
        folded_name=name.casefold(), birth_date=tags["PatientBirthDate"], sex=draw.choice("FM"),
    )  # fmt: skip
    for term in terms_of([name], [tags["PatientID"], tags["AccessionNumber"]]):
        rows.add("search_terms", study_id=study_id, term=term)
    images = [image for n in (1, 2) for image in _add_series(rows, draw, study_id, patient_id, n, at, is_ct)]
    rows.add(
        "jobs", study_id=study_id, state="done", is_quick=not is_ct, priority=0, opened_at=at,
        quiet_seconds=30, ready_at=at, attempts=1, revision=1, folder=f"results/filled/{study_id}",
        ended_at=at,
    )  # fmt: skip
    _add_result(rows, draw, study_id, images, at, is_ct, shared_id and tags["PatientID"])
    for message in ("Series 1 began to arrive.", "Series 2 began to arrive.", "pacs: its objects were sent."):
        rows.add("events", study_id=study_id, at=at, actor="node", message=message)
    rows.add("audit", at=at, actor="PACS", action="sent", study_uid=tags["StudyInstanceUID"], detail="")


def _add_series(rows, draw, study_id, patient_id, number, at, is_ct):
    series_uid, analyzer = _uid(draw), "copd_prm" if is_ct else "cf_ild"
    series_id = rows.add(
        "series", study_id=study_id, uid=series_uid, modality="CT" if is_ct else "DX", number=str(number),
        description="Chest", accepted_by=[analyzer], is_quick=not is_ct, priority=0,
    )  # fmt: skip
    images = [f"{series_uid}.{index}" for index in range(CT_SLICES if is_ct else 1)]
    kind = uid.CTImageStorage if is_ct else uid.DigitalXRayImageStorageForPresentation
    for index, image in enumerate(images):
        rows.add(
            "instances", study_id=study_id, series_id=series_id, patient_id=patient_id,
            sop_instance_uid=image, sop_class_uid=kind, path=f"images/filled/{series_id:08}-{index}.dcm",
            size_bytes=2**19, sender="PACS", received_at=at,
        )  # fmt: skip
    return images


def _add_result(rows, draw, study_id, images, at, is_ct, patient_id):
    analyzer = "copd_prm" if is_ct else "cf_ild"
    result_id = rows.add(
        "results", study_id=study_id, analyzer=analyzer, analyzer_version="1", family=analyzer,
        identity=draw.randbytes(32).hex(), fingerprint=draw.randbytes(32).hex(), status="done",
        state="current", revision=1, version=1, created_at=at, offered_at=at, warnings=[], inputs={},
        passed_over={}, measurements={"whole_lung": {"laa950_pct": 9 * draw.random()}} if is_ct else {},
        scores=[], images=images, patient_id=patient_id,
    )  # fmt: skip
    for kind in RESULT_CLASSES if is_ct else ("sr", "capture"):
        object_id = rows.add(
            "objects", study_id=study_id, result_id=result_id, kind=kind, sop_class_uid=RESULT_CLASSES[kind],
            series_uid=_uid(draw), sop_instance_uid=_uid(draw), path=f"results/filled/{study_id}/{kind}.dcm",
        )  # fmt: skip
        rows.add(
            "deliveries", object_id=object_id, destination="pacs", state="sent", attempts=1, due_at=at,
            offered_at=at, sent_at=at,
        )  # fmt: skip
