"""The `StudySource` for QIDO-RS and WADO-RS. It is a module of its own because httpx is slow to import."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import quote, urlencode

import httpx
from pydicom import Dataset
from pydicom.datadict import keyword_dict

from analyzers.output import counted
from node.backfill.source import RETURN_KEYS, FetchError, RemoteStudy
from node.config.peers import WebPeer
from node.dicomweb.client import as_unreachable_error, client_for, raise_if_unavailable, read_body
from node.dicomweb.multipart import MultipartError, read_parts
from node.errors import NoSpaceError, RefusedError
from node.intake.receiving import Intake
from node.site import Site

PAGE_STUDIES, PAGE_BYTES = 200, 16 * 2**20
AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
RETURN_TAGS = tuple(f"{keyword_dict[keyword]:08X}" for keyword in RETURN_KEYS)


class WebSource:
    def __init__(self, name: str, peer: WebPeer, site: Site, intake: Intake) -> None:
        self._name, self._peer, self._site, self._intake = name, peer, site, intake

    def find(self, keys: Mapping[str, str]) -> list[RemoteStudy]:
        """A server may return short pages or ignore the offset, so ask until no new study comes."""
        found: dict[str, RemoteStudy] = {}
        offset = 0
        while (page := self._page(keys, offset)) and any(each.study_uid not in found for each in page):
            found |= {study.study_uid: study for study in page}
            offset += len(page)
        return list(found.values())

    def retrieve(self, study_uid: str) -> None:
        with self._get(f"studies/{quote(study_uid, safe='')}", headers={"Accept": AS_STORED}) as response:
            if (status := response.status_code) != 404:  # a 404 concerns only this study
                raise_if_unavailable(self._peer, response)
            if status != 200:  # 206 would be an incomplete study
                raise FetchError(f"{self._peer.location} did not send the study (HTTP {status}).")
            try:
                parts = read_parts(response.headers.get("Content-Type", ""), self._until_stopped(response))
                refusals = [refusal for part in parts if (refusal := self._receive(part, study_uid))]
            except MultipartError as error:
                raise FetchError(f"{self._peer.location} sent a malformed response. {error}") from error
        if refusals:
            raise FetchError(f"This node refused {counted(len(refusals), 'object')}. {refusals[0]}")

    def interrupt(self) -> None:
        """Nothing to do: a download checks `site.stopping` at each chunk."""

    def _page(self, keys: Mapping[str, str], offset: int) -> list[RemoteStudy]:
        optional = [("includefield", "StudyDescription"), ("includefield", "IssuerOfPatientID")]
        query = [*keys.items(), *optional, ("limit", PAGE_STUDIES), ("offset", offset)]
        with self._get(f"studies?{urlencode(query, quote_via=quote)}") as response:
            raise_if_unavailable(self._peer, response)
            body = read_body(response, PAGE_BYTES, self._site.config.limits.send_seconds)
        if not response.is_success or body is None:
            raise FetchError(f"{self._peer.location} failed the search (HTTP {response.status_code}).")
        try:
            studies = json.loads(body or "[]")
            wanted = ({tag: study[tag] for tag in RETURN_TAGS if tag in study} for study in studies)
            return [RemoteStudy.from_dataset(Dataset.from_json(attributes)) for attributes in wanted]
        except (ValueError, TypeError, KeyError, AttributeError):
            raise FetchError(f"{self._peer.location} sent a response that cannot be read.") from None

    @contextmanager
    def _get(self, path: str, *, headers: Mapping[str, str] | None = None) -> Iterator[httpx.Response]:
        try:
            with (
                client_for(self._peer, self._site.config.limits.send_seconds) as client,
                client.stream("GET", path, headers=headers) as response,
            ):
                try:
                    yield response
                except httpx.RequestError:  # not UnreachableError: the next study may succeed
                    raise FetchError(f"{self._peer.location} stopped in mid-response.") from None
        except httpx.RequestError as error:
            raise as_unreachable_error(self._peer, error) from None

    def _until_stopped(self, response: httpx.Response) -> Iterator[bytes]:
        for chunk in response.iter_raw():
            if self._site.stopping.is_set():
                raise FetchError("The node was stopped.")
            yield chunk

    def _receive(self, part: Iterator[bytes], study_uid: str) -> RefusedError | None:
        try:
            self._intake.receive(part, self._name, only_study=study_uid)
        except NoSpaceError as refusal:
            raise FetchError(str(refusal)) from refusal
        except RefusedError as refusal:
            return refusal
        return None
