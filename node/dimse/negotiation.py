"""Who may call, and what is agreed with them."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pydicom import uid
from pydicom.uid import UID
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, build_role
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE, SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext

from node.config import Config
from node.config import peers as hosts
from node.config.peers import DimsePeer
from node.dimse.client import PROPOSED_SYNTAXES
from node.dimse.commitment import STORAGE_COMMITMENT
from node.dimse.wire import MAX_PDU_BYTES, DroppedError

VERIFICATION = UID("1.2.840.10008.1.1")
DICOM_APPLICATION = UID("1.2.840.10008.3.1.1.1")
ACCEPTED, CLASS_NOT_SUPPORTED, SYNTAX_NOT_SUPPORTED = 0, 3, 4  # PS3.8 table 9-18
_USER_INFORMATION, _MAXIMUM_LENGTH, _ROLE = 0x50, 0x51, 0x54  # types of item
LOSSLESS = {
    *uid.UncompressedTransferSyntaxes,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
}

# Result, source and reason, of PS3.8 table 9-21.
UNKNOWN_CALLER, WRONG_TITLE, TOO_MANY, NOT_NOW = (1, 1, 3), (1, 1, 7), (2, 3, 2), (2, 1, 1)


@dataclass(frozen=True)
class AssociationRejection:
    codes: tuple[int, int, int]
    why: str  # for the log


@dataclass(frozen=True)
class AssociationRequest:
    calling_ae_title: str
    called_ae_title: str
    contexts: list[PresentationContext]
    commitment_role: SCP_SCU_RoleSelectionNegotiation | None
    max_pdu_bytes: int  # 0 for no limit


def read_proposal(encoded: bytes) -> AssociationRequest:
    try:
        (pdu := A_ASSOCIATE_RQ()).decode(_essentials(encoded))
        request = pdu.to_primitive()
    except Exception as error:  # pynetdicom raises all kinds, and even asserts
        raise DroppedError("Its association request is unreadable.") from error
    roles = (item for item in request.user_information if isinstance(item, SCP_SCU_RoleSelectionNegotiation))
    return AssociationRequest(
        request.calling_ae_title,
        request.called_ae_title,
        request.presentation_context_definition_list,
        next((role for role in roles if role.sop_class_uid == STORAGE_COMMITMENT), None),
        request.maximum_length_received or 0,
    )


def _essentials(encoded: bytes) -> bytes:
    """pynetdicom refuses a whole request for NULs after a title, or for an odd item of no use here."""
    titles = b"".join(encoded[start : start + 16].partition(b"\0")[0].ljust(16) for start in (10, 26))
    items = (_used_of(item) if item[0] == _USER_INFORMATION else item for item in _items(encoded[74:]))
    return encoded[:10] + titles + encoded[42:74] + b"".join(items)


def _used_of(user_information: bytes) -> bytes:
    used = b"".join(item for item in _items(user_information[4:]) if item[0] in (_MAXIMUM_LENGTH, _ROLE))
    return struct.pack(">BxH", _USER_INFORMATION, len(used)) + used


def _items(encoded: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(encoded):
        end = start + 4 + struct.unpack_from(">H", encoded, start + 2)[0]
        yield encoded[start:end]
        start = end


def find_objection(config: Config, calling: str, called: str, address: str) -> AssociationRejection | None:
    peers = [
        peer for peer in config.peers.values() if isinstance(peer, DimsePeer) and peer.ae_title == calling
    ]
    if not peers:
        return AssociationRejection(UNKNOWN_CALLER, "No peer has that AE title. Add it under peers.")
    if not any(peer.allows_address(address) for peer in peers):
        listed = [host for peer in peers for host in peer.hosts]
        if unknown := next(filter(hosts.cannot_be_looked_up, listed), None):
            return AssociationRejection(NOT_NOW, f"It may call again later: {unknown} cannot be looked up.")
        return AssociationRejection(UNKNOWN_CALLER, f"That AE title is listed only for {', '.join(listed)}.")
    if called != config.ae_title:
        return AssociationRejection(WRONG_TITLE, f"It called {called!r}, and this node is {config.ae_title}.")
    return None


def agree(proposal: AssociationRequest, *, may_report: bool) -> list[PresentationContext]:
    """Answer each context. The node takes reports of storage commitment, but never provides it."""
    role = proposal.commitment_role  # some archives name no role when they report
    takes_reports = may_report and (role is None or bool(role.scp_role))
    return [_answer(context, takes_reports) for context in proposal.contexts]


def acceptance(proposal: AssociationRequest, answers: list[PresentationContext]) -> bytes:
    answer = A_ASSOCIATE()
    answer.application_context_name = DICOM_APPLICATION
    answer.calling_ae_title, answer.called_ae_title = proposal.calling_ae_title, proposal.called_ae_title
    answer.presentation_context_definition_results_list = answers
    answer.maximum_length_received = MAX_PDU_BYTES
    answer.implementation_class_uid = PYNETDICOM_IMPLEMENTATION_UID
    if proposal.commitment_role and any(c.abstract_syntax == STORAGE_COMMITMENT for c in accepted(answers)):
        answer.user_information.append(build_role(STORAGE_COMMITMENT, scu_role=False, scp_role=True))
    return A_ASSOCIATE_AC(answer).encode()


def accepted(answers: Iterable[PresentationContext]) -> list[PresentationContext]:
    return [context for context in answers if context.result == ACCEPTED]


def is_storage(sop_class: UID) -> bool:
    is_unknown = sop_class.name == sop_class  # private, or newer than pydicom
    return is_unknown or ("Storage" in sop_class.name and "Commitment" not in sop_class.name)


def _answer(proposed: PresentationContext, takes_reports: bool) -> PresentationContext:
    """Take any storage class in the sender's own order of syntaxes, but never invite lossy compression."""
    sop_class, syntaxes = proposed.abstract_syntax, proposed.transfer_syntax
    answer = PresentationContext()
    answer.context_id, answer.abstract_syntax, answer.result = proposed.context_id, sop_class, ACCEPTED
    if sop_class == STORAGE_COMMITMENT and takes_reports:
        syntaxes = [syntax for syntax in syntaxes if syntax in PROPOSED_SYNTAXES]
    elif not sop_class or not (sop_class == VERIFICATION or is_storage(sop_class)):
        answer.result = CLASS_NOT_SUPPORTED
    if not syntaxes:
        answer.result, syntaxes = answer.result or SYNTAX_NOT_SUPPORTED, [uid.ImplicitVRLittleEndian]
    answer.transfer_syntax = [min(syntaxes, key=lambda syntax: syntax not in LOSSLESS)]
    return answer
