"""Tests whether a peer answers, and which kinds of result it accepts, without storing anything."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
from pydicom import uid
from pynetdicom.association import Association

from node.config import Config
from node.config.peers import DimsePeer, WebPeer
from node.dicom_status import SUCCESS
from node.dicomweb.client import as_unreachable_error, client_for, raise_if_unavailable
from node.dimse.client import DimseClient
from node.dimse.commitment import STORAGE_COMMITMENT
from node.dimse.negotiation import VERIFICATION
from node.errors import UnreachableError

PROBE_SECONDS = 10.0
RESULT_CLASSES = {
    "sr": uid.ComprehensiveSRStorage,
    "seg": uid.SegmentationStorage,
    "capture": uid.SecondaryCaptureImageStorage,
    "withdrawal": uid.SecondaryCaptureImageStorage,
    "rejection": uid.KeyObjectSelectionDocumentStorage,
}


@dataclass(frozen=True)
class Probe:
    reachable: bool
    note: str
    accepts: Mapping[str, bool] = field(default_factory=dict)  # by class name; DICOMweb cannot be asked
    warning: str = ""  # why results may not arrive, although it answers


def probe(config: Config, peer: DimsePeer | WebPeer) -> Probe:
    timeout_seconds = min(PROBE_SECONDS, config.limits.send_seconds)
    if not peer.can_be_called:
        return Probe(False, f"{peer.location} has no port, so it can only call this node.")
    try:
        if isinstance(peer, WebPeer):
            return _search(peer, timeout_seconds)
        return _echo(config.ae_title, peer, timeout_seconds)
    except UnreachableError as error:
        return Probe(False, str(error))


def _echo(ae_title: str, peer: DimsePeer, timeout_seconds: float) -> Probe:
    classes = [sop_class for kind, sop_class in RESULT_CLASSES.items() if peer.accepts_kind(kind)]
    classes = list(dict.fromkeys(classes + [STORAGE_COMMITMENT] * peer.commitment))
    with DimseClient(ae_title, peer, timeout_seconds).connected([VERIFICATION, *classes]) as association:
        accepted = {context.abstract_syntax for context in association.accepted_contexts}
        echoes = VERIFICATION in accepted and _answers_echo(association)
    note = "answers C-ECHO" if echoes else "accepts an association, but no C-ECHO"
    needed = {RESULT_CLASSES[kind] for kind in peer.objects}
    warning = f"It refuses {'some' if needed & accepted else 'all'} of the results." * bool(needed - accepted)
    return Probe(True, f"{peer.location} {note}.", {one.name: one in accepted for one in classes}, warning)


def _answers_echo(association: Association) -> bool:
    with suppress(RuntimeError):  # the peer has just closed the connection
        return bool(association.send_c_echo().get("Status") == SUCCESS)
    return False


def _search(peer: WebPeer, timeout_seconds: float) -> Probe:
    """DICOMweb has no echo, so look for a study that cannot exist."""
    query = {"StudyInstanceUID": uid.generate_uid(None), "limit": "1"}
    try:
        with (
            client_for(peer, timeout_seconds) as client,
            client.stream("GET", "studies", params=query) as response,
        ):
            status = response.status_code
    except httpx.RequestError as error:
        raise as_unreachable_error(peer, error) from error
    if status in (400, 403, 405, 501):  # it may be set up only for storing
        warning = "It may refuse this node's credentials, or it may only accept results." * (status == 403)
        return Probe(True, f"{peer.location} answers, but allows no search (HTTP {status}).", warning=warning)
    raise_if_unavailable(peer, response)
    if not response.is_success:
        return Probe(False, f"{peer.location} failed a search (HTTP {status}).")
    return Probe(True, f"{peer.location} answers a search.")
