"""QIDO-RS (PS3.18 10.6). The ledger finds the studies; their series and instances are matched here."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydicom.datadict import keyword_dict

from analyzers.dicom.part10 import DamagedFileError, FileGoneError, open_stored_file
from node.dicomweb.media_types import DICOM_JSON
from node.ledger import search
from node.ledger.database import Transaction
from node.ledger.matching import Match, Name, Uids
from node.ledger.search import FoundStudy, StoredObject
from node.site import Site
from node.web.access import TheSite, User
from node.web.dicomweb import dicom_json
from node.web.dicomweb.dicom_json import Attributes
from node.web.negotiation import Wishes, choose_text
from node.web.query import MATCHING_KEYS, OPTIONAL_KEYS, RETURNED_KEYS, Level, Query, QueryError, parse_query
from node.web.resources import SERIES, STUDY, Target, TheTarget, url_of

MAX_CANDIDATES = 20_000  # the series and instances that one search may look at, its offset included
STUDIES_AT_ONCE = 20

router = APIRouter()


@router.get("/studies")
@router.get("/series")
@router.get("/instances")
@router.get(STUDY + "/series")
@router.get(STUDY + "/instances")
@router.get(SERIES + "/instances")
def search_for(request: Request, site: TheSite, user: User, target: TheTarget, wishes: Wishes) -> Response:
    level, media_type = Level(request.scope["path"].rpartition("/")[2]), choose_text(wishes, [DICOM_JSON])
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


def _warnings(query: Query, has_more: bool) -> Iterator[str]:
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
    assert not isinstance(match, Name)  # only the ledger holds names
    return any(match.matches(str(value)) for value in values if value is not None)


class _Search:
    def __init__(
        self, request: Request, site: Site, ledger: Transaction, query: Query, target: Target
    ) -> None:
        self._request, self._ledger, self._query, self._target = request, ledger, query, target
        self._config, self._root, self._candidates = site.config, site.data.root, count(1)
        self._criteria = dict(query.criteria)
        if target.study:
            named = self._criteria.get("StudyInstanceUID", Uids(frozenset([target.study])))
            assert isinstance(named, Uids)
            self._criteria["StudyInstanceUID"] = Uids(named.uids & {target.study})

    def page(self, level: Level) -> list[bytes]:
        """Return the results that were asked for, and one more if there is one."""
        offset, limit = self._query.offset, self._query.limit + 1
        if level is Level.STUDY:
            found = [[study] for study in self._studies(offset, limit).values()]
        else:
            matching = self._series() if level is Level.SERIES else self._instances()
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
        uid, tags = study.attributes["StudyInstanceUID"], self._optional_tags(Level.STUDY)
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
                    if self._matches(series := self._one_series(uid, objects), Level.SERIES):
                        yield uid, [study, series], objects
            if len(studies) < STUDIES_AT_ONCE:
                return

    def _series(self) -> Iterator[list[_Record]]:
        return (records for _, records, _ in self._members())

    def _instances(self) -> Iterator[list[_Record]]:
        for study_uid, records, objects in self._members():
            for each in objects:
                if self._matches(instance := self._instance(study_uid, each), Level.INSTANCE):
                    yield [*records, instance]

    def _one_series(self, study_uid: str, objects: Sequence[StoredObject]) -> _Record:
        first = objects[0]
        known = {
            "SeriesInstanceUID": first.series_uid,
            "Modality": first.modality,
            "NumberOfSeriesRelatedInstances": len(objects),
        }
        tags = _required_tags(Level.SERIES) | self._optional_tags(Level.SERIES)
        url = url_of(self._request, study_uid, first.series_uid)
        return _Record(url, known, self._root / first.path, tags)

    def _instance(self, study_uid: str, stored: StoredObject) -> _Record:
        known = {"SOPInstanceUID": stored.sop_instance_uid, "SOPClassUID": stored.sop_class_uid}
        included = self._query.included
        tags = None if included is None else _required_tags(Level.INSTANCE) | included
        url = url_of(self._request, study_uid, stored.series_uid, stored.sop_instance_uid)
        return _Record(url, known, self._root / stored.path, tags)

    def _optional_tags(self, level: Level) -> frozenset[int]:
        tags = frozenset(keyword_dict[key] for key in OPTIONAL_KEYS[level])
        return tags if self._query.included is None else tags & self._query.included

    def _matches(self, record: _Record, level: Level) -> bool:
        if next(self._candidates) > MAX_CANDIDATES:
            raise QueryError(
                f"The search would look at more than {MAX_CANDIDATES} series and instances. "
                "Narrow it by study, patient or date."
            )
        criteria = {key: self._criteria[key] for key in MATCHING_KEYS[level] if key in self._criteria}
        return record.matches(criteria)


def _required_tags(level: Level) -> frozenset[int]:
    keys = (*MATCHING_KEYS[level], *RETURNED_KEYS[level])
    return frozenset(keyword_dict[key.partition(".")[0]] for key in keys)
