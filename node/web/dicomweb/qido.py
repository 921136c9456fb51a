"""QIDO-RS (PS3.18 8.3.4 and 10.6). The ledger matches studies; series and instances are matched here."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydicom.datadict import dictionary_VR, keyword_dict

from analyzers.dicom.stored_files import DamagedFileError, FileGoneError, open_stored_file
from node.config.access import Role
from node.config.conditions import read_date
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
from node.web.roles import requires


class QueryLevel(StrEnum):
    STUDY = "studies"
    SERIES = "series"
    INSTANCE = "instances"


MATCHING_KEYS = {  # a search also accepts those of the levels above it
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
OPTIONAL_KEYS = {  # returned if includefield names them. For an instance, it may name any attribute
    QueryLevel.STUDY: ("PatientAge", "PatientSize", "PatientWeight", "ProcedureCodeSequence"),
    QueryLevel.SERIES: (
        "ProtocolName", "Laterality", "Manufacturer", "ManufacturerModelName", "InstitutionName",
        "StationName",
    ),
}  # fmt: skip
MAX_RESULTS = {QueryLevel.STUDY: 1000, QueryLevel.SERIES: 1000, QueryLevel.INSTANCE: 5000}
MAX_CANDIDATES = 20_000  # series and instances that one search may examine, including skipped ones
STUDIES_PER_QUERY = 20
MAX_VALUE_CHARACTERS = 256  # does not apply to a list of UIDs
MORE_RESULTS = "There are additional results that can be requested"
UNSUPPORTED_MATCHING = {  # the warnings of PS3.18 8.3.4
    "fuzzymatching": "Only literal matching has been performed.",
    "emptyvaluematching": "Empty Value Matching has not been performed.",
    "multiplevaluematching": "Multiple Value Matching has not been performed.",
}

_OPTIONS = ("limit", "offset", "includefield", "accept", "charset", *UNSUPPORTED_MATCHING)
_LOWER_CASE_KEYWORDS = {keyword.lower() for keyword in keyword_dict}
_KEYWORDS = {tag: keyword for keyword, tag in keyword_dict.items()}
_TIME = re.compile(r"(([01][0-9]|2[0-3])([0-5][0-9]([0-5][0-9]|60)?)?)(\.[0-9]{1,6})?")

router = APIRouter()


class QueryError(Exception):
    """A query is invalid or too broad. The message never quotes its values, which may name a patient."""


@dataclass(frozen=True)
class QidoQuery:
    criteria: Criteria
    included: frozenset[int] | None  # tags; None for all
    offset: int
    limit: int
    warnings: Sequence[str]


def parse_query(level: QueryLevel, parameters: Iterable[tuple[str, str]]) -> QidoQuery:
    given: defaultdict[str, list[str]] = defaultdict(list)
    ignored = []
    for name, value in parameters:
        if name in _OPTIONS or _is_meant_as_attribute(name):
            given[name if name in _OPTIONS else _keyword(name)].append(value.strip())
        else:
            ignored.append(name)  # as PS3.18 8.3 requires
    options = {name: given.pop(name, []) for name in _OPTIONS}
    fields = [field.strip() for value in options["includefield"] for field in value.split(",") if field]
    included = frozenset(_parse_tags(name)[0] for name in (*fields, *given) if name != "all")
    criteria = {
        key: _parse_match(level, key, values) for key, values in given.items() if "".join(values).strip("*")
    }
    _check_order(criteria)
    return QidoQuery(
        criteria,
        None if "all" in fields else included,
        _parse_count("offset", options["offset"], 0),
        min(_parse_count("limit", options["limit"], MAX_RESULTS[level]), MAX_RESULTS[level]),
        list(_warnings(options, ignored)),
    )


def _is_meant_as_attribute(name: str) -> bool:
    """A mistyped keyword or tag must not be ignored, or the search would return other patients' studies."""
    first = name.strip().partition(".")[0]
    return bool(re.match("[A-Z0-9(]|[0-9a-fA-F]{8}", first)) or first.lower() in _LOWER_CASE_KEYWORDS


def _warnings(options: Mapping[str, Sequence[str]], ignored: Sequence[str]) -> Iterator[str]:
    for name, effect in UNSUPPORTED_MATCHING.items():
        if "true" in options[name]:
            yield f"The {name} parameter is not supported. {effect}"
    if ignored:
        names = ", ".join(map(quote, dict.fromkeys(ignored)))
        yield f"These parameters are not supported, and were ignored: {names[:MAX_VALUE_CHARACTERS]}."


def _check_order(criteria: Criteria) -> None:
    """Refuse a reversed range. StudyTime may run past midnight if StudyDate is given too."""
    for key, match in criteria.items():
        may_wrap = key == "StudyTime" and "StudyDate" in criteria
        if isinstance(match, RangeMatch) and match.first > match.last and not may_wrap:
            raise QueryError(f"The range of {key} ends before it begins.")


def _parse_tags(name: str) -> list[int]:
    """Parse a keyword or tag, or a dotted path of them into sequences."""
    try:
        return [
            int(part, 16) if re.fullmatch("[0-9A-Fa-f]{8}", part) else keyword_dict[part or "?"]
            for part in name.split(".")
        ]
    except KeyError:
        raise QueryError(f"{name[:64]!r} is not a DICOM keyword, a tag or a search option.") from None


def _keyword(name: str) -> str:
    return ".".join(_KEYWORDS.get(tag) or f"{tag:08X}" for tag in _parse_tags(name))


def _parse_count(name: str, values: Sequence[str], default: int) -> int:
    if values and not re.fullmatch("[0-9]{1,18}", " ".join(values)):
        raise QueryError(f"{name} takes one whole number, 0 or more.")
    return int(values[0]) if values else default


def _parse_match(level: QueryLevel, key: str, values: Sequence[str]) -> Match:
    levels = list(QueryLevel)
    keys = [key for above in levels[: levels.index(level) + 1] for key in MATCHING_KEYS[above]]
    if key not in keys:
        raise QueryError(f"A search for {level} cannot match on {key}. It can match on {', '.join(keys)}.")
    text, vr = ",".join(values), dictionary_VR(key.rpartition(".")[2])
    if re.search(r"[\x00-\x1f]", text) or (vr != "UI" and len(text) > MAX_VALUE_CHARACTERS):
        raise QueryError(f"{key} takes up to {MAX_VALUE_CHARACTERS} characters, and no control character.")
    items = [value.strip() for value in re.split(r"[,\\]", text)]
    if len(values) > 1 and vr not in ("UI", "CS"):
        raise QueryError(f"{key} is given twice, and takes one value.")
    match vr:
        case "CS":
            return WildcardMatch(tuple(item.upper() for item in items))
        case "UI" if re.search(r"[*?]", text):
            raise QueryError(f"{key} takes whole UIDs, with no wildcard.")
        case "UI":
            return UidListMatch(frozenset(items))
        case "DA":
            return _parse_dates(key, text)
        case "TM":
            return _parse_times(key, text)
        case "IS" if not re.fullmatch("[+-]?[0-9]{1,12}", text):
            raise QueryError(f"{key} takes a whole number.")
        case "IS":
            return NumberMatch(int(text))
    return NameMatch(text) if vr == "PN" else WildcardMatch((text,))


def _split_range(text: str) -> tuple[str, str]:
    first, dash, last = text.partition("-")
    return first, last if dash else first


def _parse_dates(key: str, text: str) -> RangeMatch:
    first, last = _split_range(text)
    span = RangeMatch(first or "00010101", last or "99991231")
    if not all(each.isdecimal() and read_date(each) for each in (span.first, span.last)):
        raise QueryError(f"{key} takes a date as YYYYMMDD, or a range: FIRST-LAST, FIRST- or -LAST.")
    return span


def _parse_times(key: str, text: str) -> RangeMatch:
    """A partial time covers its whole last unit: 10 means 10:00:00 to 10:59:59."""
    first, last = _split_range(text)
    begins, ends = _TIME.fullmatch(first or "00"), _TIME.fullmatch(last or "23")
    if not (begins and ends):
        raise QueryError(
            f"{key} takes a time as HH, HHMM or HHMMSS, or a range: FIRST-LAST, FIRST- or -LAST."
        )
    return RangeMatch(begins[1].ljust(6, "0"), f"{ends[1]}5959"[:6], is_range="-" in text)


@router.get("/studies")
@router.get("/series")
@router.get("/instances")
@router.get(STUDY + "/series")
@router.get(STUDY + "/instances")
@router.get(SERIES + "/instances")
@requires(Role.READ)
def search_for(
    request: Request, site: SiteDep, user: UserDep, uids: PathUidsDep, accept: AcceptDep
) -> Response:
    level = QueryLevel(request.scope["path"].rpartition("/")[2])
    media_type = choose_media_type(accept, [DICOM_JSON])
    query = parse_query(level, request.query_params.multi_items())
    with site.ledger.read() as ledger:
        found = _Search(request, site, ledger, query, uids).page(level)
    page = found[: query.limit]
    with site.ledger.write() as ledger:
        keys = f" by {', '.join(sorted(query.criteria))}" if query.criteria else ""
        ledger.audit(user, "searched", uids.study, f"For {level}{keys}: {len(page)} found")
    # The standard requires 204 when nothing matches, but Orthanc's client fails on that.
    response = Response(b"[" + b",".join(page) + b"]", media_type=media_type)
    more = [MORE_RESULTS] if len(found) > len(page) else []
    for warning in (*more, *query.warnings):
        response.headers.append("Warning", f'299 parenchyma "{warning}"')
    return response


@dataclass(frozen=True)
class _Entity:
    """A study, series or instance: the attributes known from the ledger, and a file with the others."""

    url: str
    known: Mapping[str, object]
    path: Path | None
    tags: Collection[int] | None  # the tags to read from the file; None for all

    @cached_property
    def attributes(self) -> Attributes:
        known = dicom_json.from_values({**self.known, "RetrieveURL": self.url})
        if self.path:
            with suppress(FileGoneError, DamagedFileError), open_stored_file(self.path) as stored:
                return dicom_json.from_file(stored, self.url, self.tags) | known
        return known

    def matches(self, criteria: Mapping[str, Match]) -> bool:
        """Test the ledger's attributes first, so that the file often need not be opened."""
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
    assert not isinstance(match, NameMatch)  # names are matched only in the ledger
    return any(match.matches(str(value)) for value in values if value is not None)


class _Search:
    def __init__(
        self, request: Request, site: Site, ledger: Transaction, query: QidoQuery, uids: PathUids
    ) -> None:
        self._request, self._ledger, self._query, self._uids = request, ledger, query, uids
        self._config, self._root, self._candidates = site.config, site.data.root, count(1)
        self._criteria = dict(query.criteria)
        if uids.study:
            named = self._criteria.get("StudyInstanceUID", UidListMatch(frozenset([uids.study])))
            assert isinstance(named, UidListMatch)
            self._criteria["StudyInstanceUID"] = UidListMatch(named.uids & {uids.study})

    def page(self, level: QueryLevel) -> list[bytes]:
        """Return the requested page, plus one result if there are more."""
        offset, limit = self._query.offset, self._query.limit + 1
        if level is QueryLevel.STUDY:
            found = [[study] for study in self._studies(offset, limit).values()]
        else:
            series = (entities for _, entities, _ in self._matching_series())
            matching = series if level is QueryLevel.SERIES else self._instances()
            found = list(islice(matching, offset, offset + limit))
        return [
            dicom_json.dumps({tag: value for entity in entities for tag, value in entity.attributes.items()})
            for entities in found
        ]

    def _studies(self, offset: int, limit: int) -> dict[str, _Entity]:
        found = search.find_studies(self._ledger, self._config, self._criteria, offset, limit)
        sizes = search.series_sizes(self._ledger, self._config, [study.id for study in found])
        return {
            study.attributes["StudyInstanceUID"]: self._study_entity(study, sizes[study.id])
            for study in found
        }

    def _study_entity(self, study: FoundStudy, series: Sequence[search.SeriesSize]) -> _Entity:
        uid, tags = study.attributes["StudyInstanceUID"], self._optional_tags(QueryLevel.STUDY)
        known = {
            **study.attributes,
            "ModalitiesInStudy": sorted({each.modality for each in series} - {""}),
            "NumberOfStudyRelatedSeries": len(series),
            "NumberOfStudyRelatedInstances": sum(each.instances for each in series),
            "InstanceAvailability": "ONLINE",
        }
        path = self._root / search.stored_objects(self._ledger, self._config, uid)[0].path if tags else None
        return _Entity(url_of(self._request, uid), known, path, tags)

    def _matching_series(self) -> Iterator[tuple[str, list[_Entity], list[StoredObject]]]:
        """For each matching series, yield its study's UID, the study and series entities, and its objects."""
        for offset in count(0, STUDIES_PER_QUERY):
            studies = self._studies(offset, STUDIES_PER_QUERY)
            for uid, study in studies.items():
                by_series: defaultdict[str, list[StoredObject]] = defaultdict(list)
                for each in search.stored_objects(self._ledger, self._config, uid, self._uids.series):
                    by_series[each.series_uid].append(each)
                for objects in by_series.values():
                    if self._matches(series := self._series_entity(uid, objects), QueryLevel.SERIES):
                        yield uid, [study, series], objects
            if len(studies) < STUDIES_PER_QUERY:
                return

    def _instances(self) -> Iterator[list[_Entity]]:
        for study_uid, entities, objects in self._matching_series():
            for each in objects:
                if self._matches(instance := self._instance_entity(study_uid, each), QueryLevel.INSTANCE):
                    yield [*entities, instance]

    def _series_entity(self, study_uid: str, objects: Sequence[StoredObject]) -> _Entity:
        first = objects[0]
        known = {
            "SeriesInstanceUID": first.series_uid,
            "Modality": first.modality,
            "NumberOfSeriesRelatedInstances": len(objects),
        }
        tags = _required_tags(QueryLevel.SERIES) | self._optional_tags(QueryLevel.SERIES)
        url = url_of(self._request, study_uid, first.series_uid)
        return _Entity(url, known, self._root / first.path, tags)

    def _instance_entity(self, study_uid: str, stored: StoredObject) -> _Entity:
        known = {"SOPInstanceUID": stored.sop_instance_uid, "SOPClassUID": stored.sop_class_uid}
        included = self._query.included
        tags = None if included is None else _required_tags(QueryLevel.INSTANCE) | included
        url = url_of(self._request, study_uid, stored.series_uid, stored.sop_instance_uid)
        return _Entity(url, known, self._root / stored.path, tags)

    def _optional_tags(self, level: QueryLevel) -> frozenset[int]:
        tags = frozenset(keyword_dict[key] for key in OPTIONAL_KEYS[level])
        return tags if self._query.included is None else tags & self._query.included

    def _matches(self, entity: _Entity, level: QueryLevel) -> bool:
        if next(self._candidates) > MAX_CANDIDATES:
            raise QueryError(
                f"The search would examine more than {MAX_CANDIDATES} series and instances. "
                "Narrow it by study, patient or date."
            )
        criteria = {key: self._criteria[key] for key in MATCHING_KEYS[level] if key in self._criteria}
        return entity.matches(criteria)


def _required_tags(level: QueryLevel) -> frozenset[int]:
    keys = (*MATCHING_KEYS[level], *RETURNED_KEYS[level])
    return frozenset(keyword_dict[key.partition(".")[0]] for key in keys)
