"""A QIDO-RS query (PS3.18 8.3.4), and the attributes that each level matches and returns."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from functools import cached_property
from itertools import count, islice
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydicom.datadict import dictionary_VR, keyword_dict

from analyzers.dicom.part10 import DamagedFileError, FileGoneError, open_stored_file
from node.dicomweb.multipart import DICOM_JSON
from node.ledger import search
from node.ledger.database import Transaction
from node.ledger.matching import Match, NameMatch, NumberMatch, RangeMatch, UidListMatch, WildcardMatch
from node.ledger.search import PATIENT_COLUMNS, STUDY_COLUMNS, Criteria, FoundStudy, StoredObject
from node.site import Site
from node.web.dependencies import SERIES, STUDY, PathUids, PathUidsDep, SiteDep, UserDep, url_of
from node.web.dicomweb import dicom_json
from node.web.dicomweb.accept import AcceptDep, choose_media_type
from node.web.dicomweb.dicom_json import Attributes


class QueryLevel(StrEnum):
    STUDY = "studies"
    SERIES = "series"
    INSTANCE = "instances"


MATCHING_KEYS = {  # a search also takes those of the levels above it
    QueryLevel.STUDY: (*STUDY_COLUMNS, *PATIENT_COLUMNS, "ModalitiesInStudy"),
    QueryLevel.SERIES: (
        "SeriesInstanceUID", "Modality", "SeriesNumber", "SeriesDescription", "BodyPartExamined",
        "PerformedProcedureStepStartDate", "PerformedProcedureStepStartTime",
        "RequestAttributesSequence.ScheduledProcedureStepID",
        "RequestAttributesSequence.RequestedProcedureID",
    ),
    QueryLevel.INSTANCE: ("SOPInstanceUID", "SOPClassUID", "InstanceNumber"),
}  # fmt: skip
RETURNED_KEYS = {  # besides the matching keys
    QueryLevel.STUDY: (
        "NumberOfStudyRelatedSeries", "NumberOfStudyRelatedInstances", "InstanceAvailability", "RetrieveURL",
    ),
    QueryLevel.SERIES: ("NumberOfSeriesRelatedInstances", "SeriesDate", "SeriesTime", "RetrieveURL"),
    QueryLevel.INSTANCE: ("Rows", "Columns", "BitsAllocated", "NumberOfFrames", "RetrieveURL"),
}  # fmt: skip
OPTIONAL_KEYS = {  # for includefield. Of an instance, it returns any attribute
    QueryLevel.STUDY: ("PatientAge", "PatientSize", "PatientWeight", "ProcedureCodeSequence"),
    QueryLevel.SERIES: (
        "ProtocolName", "Laterality", "Manufacturer", "ManufacturerModelName", "InstitutionName",
        "StationName",
    ),
}  # fmt: skip
MAX_RESULTS = {QueryLevel.STUDY: 1000, QueryLevel.SERIES: 1000, QueryLevel.INSTANCE: 5000}
MAX_VALUE_CHARACTERS = 256  # but for a list of UIDs

_OPTIONS = ("limit", "offset", "includefield", "fuzzymatching", "accept", "charset")
_KEYWORDS = {tag: keyword for keyword, tag in keyword_dict.items()}
_TIME = re.compile(r"(([01][0-9]|2[0-3])([0-5][0-9]([0-5][0-9]|60)?)?)(\.[0-9]{1,6})?")


class QueryError(Exception):
    """A query cannot be answered. The message quotes none of its values."""


@dataclass(frozen=True)
class QidoQuery:
    criteria: Criteria
    included: frozenset[int] | None  # tags; None for all
    offset: int
    limit: int
    is_fuzzy: bool


def levels_to(level: QueryLevel) -> list[QueryLevel]:
    return list(QueryLevel)[: list(QueryLevel).index(level) + 1]


def parse_query(level: QueryLevel, parameters: Iterable[tuple[str, str]]) -> QidoQuery:
    given: defaultdict[str, list[str]] = defaultdict(list)
    for name, value in parameters:
        given[name if name in _OPTIONS else _keyword(name)].append(value.strip())
    options = {name: given.pop(name, []) for name in _OPTIONS}
    fields = [field.strip() for value in options["includefield"] for field in value.split(",") if field]
    included = frozenset(_tags(name)[0] for name in (*fields, *given) if name != "all")
    criteria = {
        key: _match(level, key, values) for key, values in given.items() if "".join(values).strip("*")
    }
    _check_order(criteria)
    return QidoQuery(
        criteria,
        None if "all" in fields else included,
        _count("offset", options["offset"], 0),
        min(_count("limit", options["limit"], MAX_RESULTS[level]), MAX_RESULTS[level]),
        "true" in options["fuzzymatching"],
    )


def _check_order(criteria: Criteria) -> None:
    """Only with a range of dates can a study's times run past midnight."""
    for key, match in criteria.items():
        may_wrap = key == "StudyTime" and "StudyDate" in criteria
        if isinstance(match, RangeMatch) and match.first > match.last and not may_wrap:
            raise QueryError(f"The range of {key} ends before it begins.")


def _tags(name: str) -> list[int]:
    """Read an attribute's keyword or tag, after those of any sequences that hold it."""
    try:
        return [
            int(part, 16) if re.fullmatch("[0-9A-Fa-f]{8}", part) else keyword_dict[part or "?"]
            for part in name.split(".")
        ]
    except KeyError:
        raise QueryError(f"{name[:64]!r} is no DICOM keyword or tag, and no option of a search.") from None


def _keyword(name: str) -> str:
    return ".".join(_KEYWORDS.get(tag) or f"{tag:08X}" for tag in _tags(name))


def _count(name: str, values: Sequence[str], default: int) -> int:
    if values and not re.fullmatch("[0-9]{1,18}", " ".join(values)):
        raise QueryError(f"{name} takes one whole number, 0 or more.")
    return int(values[0]) if values else default


def _match(level: QueryLevel, key: str, values: Sequence[str]) -> Match:
    keys = [key for above in levels_to(level) for key in MATCHING_KEYS[above]]
    if key not in keys:
        raise QueryError(f"A search for {level} cannot match on {key}. It can on {', '.join(keys)}.")
    text, vr = ",".join(values), dictionary_VR(key.rpartition(".")[2])
    if re.search(r"[\x00-\x1f]", text) or (vr != "UI" and len(text) > MAX_VALUE_CHARACTERS):
        raise QueryError(f"{key} takes up to {MAX_VALUE_CHARACTERS} characters, and no control character.")
    if vr in ("UI", "CS"):
        return _any_of(key, vr, [value.strip() for value in re.split(r"[,\\]", text)])
    if len(values) > 1:
        raise QueryError(f"{key} is given twice, and takes one value.")
    return _single(key, vr, text)


def _any_of(key: str, vr: str, values: Sequence[str]) -> Match:
    if vr == "CS":
        return WildcardMatch(tuple(value.upper() for value in values))
    if re.search(r"[*?]", "".join(values)):
        raise QueryError(f"{key} takes whole UIDs, with no wildcard.")
    return UidListMatch(frozenset(values))


def _single(key: str, vr: str, text: str) -> Match:
    match vr:
        case "DA":
            return _dates(key, text)
        case "TM":
            return _times(key, text)
        case "IS" if not re.fullmatch("[+-]?[0-9]{1,12}", text):
            raise QueryError(f"{key} takes a whole number.")
        case "IS":
            return NumberMatch(int(text))
    return NameMatch(text) if vr == "PN" else WildcardMatch((text,))


def _ends(text: str) -> tuple[str, str]:
    first, dash, last = text.partition("-")
    return first, last if dash else first


def _dates(key: str, text: str) -> RangeMatch:
    first, last = _ends(text)
    span = RangeMatch(first or "00010101", last or "99991231")
    if not (_is_date(span.first) and _is_date(span.last)):
        raise QueryError(f"{key} takes a date as YYYYMMDD, or a range: FIRST-LAST, FIRST- or -LAST.")
    return span


def _is_date(text: str) -> bool:
    try:
        return bool(re.fullmatch("[0-9]{8}", text) and date.fromisoformat(text))
    except ValueError:
        return False


def _times(key: str, text: str) -> RangeMatch:
    """A time stands for all of its last unit: 10 is 10:00:00 to 10:59:59."""
    first, last = _ends(text)
    begins, ends = _TIME.fullmatch(first or "00"), _TIME.fullmatch(last or "23")
    if not (begins and ends):
        raise QueryError(
            f"{key} takes a time as HH, HHMM or HHMMSS, or a range: FIRST-LAST, FIRST- or -LAST."
        )
    return RangeMatch(begins[1].ljust(6, "0"), f"{ends[1]}5959"[:6], is_range="-" in text)


# MERGED: QIDO-RS (PS3.18 10.6). The ledger finds the studies; their series and instances are matched here.


MAX_CANDIDATES = 20_000  # the series and instances that one search may look at, its offset included
STUDIES_AT_ONCE = 20

router = APIRouter()


@router.get("/studies")
@router.get("/series")
@router.get("/instances")
@router.get(STUDY + "/series")
@router.get(STUDY + "/instances")
@router.get(SERIES + "/instances")
def search_for(
    request: Request, site: SiteDep, user: UserDep, target: PathUidsDep, wishes: AcceptDep
) -> Response:
    level, media_type = (
        QueryLevel(request.scope["path"].rpartition("/")[2]),
        choose_media_type(wishes, [DICOM_JSON]),
    )
    query = parse_query(level, request.query_params.multi_items())
    with site.ledger.read() as ledger:
        found = _Search(request, site, ledger, query, target).page(level)
    page = found[: query.limit]
    with site.ledger.write() as ledger:
        keys = f" by {', '.join(sorted(query.criteria))}" if query.criteria else ""
        ledger.audit(user, "searched", target.study, f"For {level}{keys}: {len(page)} found")
    # With no match the standard has 204, on which Orthanc's client fails.
    response = Response(b"[" + b",".join(page) + b"]", media_type=media_type)
    for warning in _warnings(query, has_more=len(found) > len(page)):
        response.headers.append("Warning", f'299 parenchyma "{warning}"')
    return response


def _warnings(query: QidoQuery, has_more: bool) -> Iterator[str]:
    if has_more:
        yield "There are additional results that can be requested"
    if query.is_fuzzy:
        yield "The fuzzymatching parameter is not supported. Only literal matching has been performed."


@dataclass(frozen=True)
class _Record:
    """A study, series or instance: what the ledger says of it, and a file that says the rest."""

    url: str
    known: Mapping[str, object]
    path: Path | None
    tags: Collection[int] | None  # those wanted of the file; None for all

    @cached_property
    def attributes(self) -> Attributes:
        known = dicom_json.from_values({**self.known, "RetrieveURL": self.url})
        if self.path:
            with suppress(FileGoneError, DamagedFileError), open_stored_file(self.path) as stored:
                return dicom_json.from_file(stored, self.url, self.tags) | known
        return known

    def matches(self, criteria: Mapping[str, Match]) -> bool:
        """Ask the ledger's values first, which may spare a file."""
        keys = sorted(criteria, key=lambda key: key not in self.known)
        return all(_any_matches(criteria[key], self._values(key)) for key in keys)

    def _values(self, key: str) -> Sequence[object]:
        if key in self.known:
            return [self.known[key]]
        found = [self.attributes]
        for keyword in key.split("."):
            tag = f"{keyword_dict[keyword]:08X}"
            found = [value for item in found for value in item.get(tag, {}).get("Value", ())]
        return found


def _any_matches(match: Match, values: Sequence[object]) -> bool:
    assert not isinstance(match, NameMatch)  # only the ledger holds names
    return any(match.matches(str(value)) for value in values if value is not None)


class _Search:
    def __init__(
        self, request: Request, site: Site, ledger: Transaction, query: QidoQuery, target: PathUids
    ) -> None:
        self._request, self._ledger, self._query, self._target = request, ledger, query, target
        self._config, self._root, self._candidates = site.config, site.data.root, count(1)
        self._criteria = dict(query.criteria)
        if target.study:
            named = self._criteria.get("StudyInstanceUID", UidListMatch(frozenset([target.study])))
            assert isinstance(named, UidListMatch)
            self._criteria["StudyInstanceUID"] = UidListMatch(named.uids & {target.study})

    def page(self, level: QueryLevel) -> list[bytes]:
        """Return the results that were asked for, and one more if there is one."""
        offset, limit = self._query.offset, self._query.limit + 1
        if level is QueryLevel.STUDY:
            found = [[study] for study in self._studies(offset, limit).values()]
        else:
            matching = self._series() if level is QueryLevel.SERIES else self._instances()
            found = list(islice(matching, offset, offset + limit))
        return [
            dicom_json.dumps({tag: value for record in records for tag, value in record.attributes.items()})
            for records in found
        ]

    def _studies(self, offset: int, limit: int) -> dict[str, _Record]:
        found = search.find_studies(self._ledger, self._config, self._criteria, offset, limit)
        extents = search.extents(self._ledger, self._config, [study.id for study in found])
        return {
            study.attributes["StudyInstanceUID"]: self._study(study, extents[study.id]) for study in found
        }

    def _study(self, study: FoundStudy, series: Sequence[search.Extent]) -> _Record:
        uid, tags = study.attributes["StudyInstanceUID"], self._optional_tags(QueryLevel.STUDY)
        known = {
            **study.attributes,
            "ModalitiesInStudy": sorted({each.modality for each in series} - {""}),
            "NumberOfStudyRelatedSeries": len(series),
            "NumberOfStudyRelatedInstances": sum(each.instances for each in series),
            "InstanceAvailability": "ONLINE",
        }
        path = self._root / search.stored_objects(self._ledger, self._config, uid)[0].path if tags else None
        return _Record(url_of(self._request, uid), known, path, tags)

    def _members(self) -> Iterator[tuple[str, list[_Record], list[StoredObject]]]:
        """Yield each matching series: its study's UID, the records of both, and its objects."""
        for offset in count(0, STUDIES_AT_ONCE):
            studies = self._studies(offset, STUDIES_AT_ONCE)
            for uid, study in studies.items():
                by_series: defaultdict[str, list[StoredObject]] = defaultdict(list)
                for each in search.stored_objects(self._ledger, self._config, uid, self._target.series):
                    by_series[each.series_uid].append(each)
                for objects in by_series.values():
                    if self._matches(series := self._one_series(uid, objects), QueryLevel.SERIES):
                        yield uid, [study, series], objects
            if len(studies) < STUDIES_AT_ONCE:
                return

    def _series(self) -> Iterator[list[_Record]]:
        return (records for _, records, _ in self._members())

    def _instances(self) -> Iterator[list[_Record]]:
        for study_uid, records, objects in self._members():
            for each in objects:
                if self._matches(instance := self._instance(study_uid, each), QueryLevel.INSTANCE):
                    yield [*records, instance]

    def _one_series(self, study_uid: str, objects: Sequence[StoredObject]) -> _Record:
        first = objects[0]
        known = {
            "SeriesInstanceUID": first.series_uid,
            "Modality": first.modality,
            "NumberOfSeriesRelatedInstances": len(objects),
        }
        tags = _required_tags(QueryLevel.SERIES) | self._optional_tags(QueryLevel.SERIES)
        url = url_of(self._request, study_uid, first.series_uid)
        return _Record(url, known, self._root / first.path, tags)

    def _instance(self, study_uid: str, stored: StoredObject) -> _Record:
        known = {"SOPInstanceUID": stored.sop_instance_uid, "SOPClassUID": stored.sop_class_uid}
        included = self._query.included
        tags = None if included is None else _required_tags(QueryLevel.INSTANCE) | included
        url = url_of(self._request, study_uid, stored.series_uid, stored.sop_instance_uid)
        return _Record(url, known, self._root / stored.path, tags)

    def _optional_tags(self, level: QueryLevel) -> frozenset[int]:
        tags = frozenset(keyword_dict[key] for key in OPTIONAL_KEYS[level])
        return tags if self._query.included is None else tags & self._query.included

    def _matches(self, record: _Record, level: QueryLevel) -> bool:
        if next(self._candidates) > MAX_CANDIDATES:
            raise QueryError(
                f"The search would look at more than {MAX_CANDIDATES} series and instances. "
                "Narrow it by study, patient or date."
            )
        criteria = {key: self._criteria[key] for key in MATCHING_KEYS[level] if key in self._criteria}
        return record.matches(criteria)


def _required_tags(level: QueryLevel) -> frozenset[int]:
    keys = (*MATCHING_KEYS[level], *RETURNED_KEYS[level])
    return frozenset(keyword_dict[key.partition(".")[0]] for key in keys)
