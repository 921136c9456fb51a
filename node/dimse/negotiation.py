"""Association negotiation: which callers are accepted, and with which presentation contexts."""

import struct
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from pydicom import uid
from pydicom.uid import UID
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, build_role
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE, SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext

from analyzers.dicom.instances import CT_CLASSES
from node.config import Config
from node.config.peers import DimsePeer, cannot_be_looked_up
from node.dimse.client import OUTBOUND_SYNTAXES
from node.dimse.commitment import STORAGE_COMMITMENT
from node.dimse.wire import MAX_PDU_BYTES, CallerError

VERIFICATION = UID("1.2.840.10008.1.1")
APPLICATION_CONTEXT = UID("1.2.840.10008.3.1.1.1")
ACCEPTED, CLASS_NOT_SUPPORTED, SYNTAX_NOT_SUPPORTED = 0, 3, 4  # PS3.8 table 9-18
_USER_INFORMATION, _MAXIMUM_LENGTH, _ROLE = 0x50, 0x51, 0x54  # item types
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
DECODABLE = {*LOSSLESS, *uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes}
# These two often hold lossless data, which a sender such as Orthanc cannot convert. So each is refused only
# beside its own lossless form.
LOSSLESS_FORMS = {uid.JPEG2000: {uid.JPEG2000Lossless}, uid.HTJ2K: {uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL}}
RADIOGRAPH_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
)

# The result, source and reason of a rejection: PS3.8 table 9-21.
CALLING_AE_UNKNOWN, CALLED_AE_UNKNOWN = (1, 1, 3), (1, 1, 7)
LOCAL_LIMIT_EXCEEDED, TRANSIENT = (2, 3, 2), (2, 1, 1)


@dataclass(frozen=True)
class AssociationRejection:
    codes: tuple[int, int, int]
    reason: str  # for the log


@dataclass(frozen=True)
class AssociationRequest:
    calling_ae_title: str
    called_ae_title: str
    contexts: list[PresentationContext]
    commitment_role: SCP_SCU_RoleSelectionNegotiation | None
    max_pdu_bytes: int  # 0 for no limit


def decode_request(encoded: bytes) -> AssociationRequest:
    try:
        (pdu := A_ASSOCIATE_RQ()).decode(_sanitised(encoded))
        request = pdu.to_primitive()
    except Exception as error:  # pynetdicom raises many types here, including AssertionError
        raise CallerError("The association request is unreadable.") from error
    roles = (item for item in request.user_information if isinstance(item, SCP_SCU_RoleSelectionNegotiation))
    return AssociationRequest(
        request.calling_ae_title,
        request.called_ae_title,
        request.presentation_context_definition_list,
        next((role for role in roles if role.sop_class_uid == STORAGE_COMMITMENT), None),
        request.maximum_length_received or 0,
    )


def _sanitised(encoded: bytes) -> bytes:
    """Remove NUL padding from AE titles, and unused sub-items. pynetdicom can refuse a request for either."""
    titles = b"".join(encoded[start : start + 16].partition(b"\0")[0].ljust(16) for start in (10, 26))
    items = (_stripped(item) if item[0] == _USER_INFORMATION else item for item in _items(encoded[74:]))
    return encoded[:10] + titles + encoded[42:74] + b"".join(items)


def _stripped(user_information: bytes) -> bytes:
    used = b"".join(item for item in _items(user_information[4:]) if item[0] in (_MAXIMUM_LENGTH, _ROLE))
    return struct.pack(">BxH", _USER_INFORMATION, len(used)) + used


def _items(encoded: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(encoded):
        end = start + 4 + struct.unpack_from(">H", encoded, start + 2)[0]
        yield encoded[start:end]
        start = end


def peers_with_title(config: Config, ae_title: str) -> dict[str, DimsePeer]:
    dimse_peers = ((name, peer) for name, peer in config.peers.items() if isinstance(peer, DimsePeer))
    return {name: peer for name, peer in dimse_peers if peer.ae_title == ae_title}


def find_rejection(config: Config, request: AssociationRequest, address: str) -> AssociationRejection | None:
    peers = peers_with_title(config, request.calling_ae_title).values()
    if not peers:
        return AssociationRejection(CALLING_AE_UNKNOWN, "No peer has that AE title. Add it under peers.")
    if not any(peer.allows_address(address) for peer in peers):
        listed = [host for peer in peers for host in peer.hosts]
        if host := next(filter(cannot_be_looked_up, listed), None):
            return AssociationRejection(TRANSIENT, f"{host} cannot be resolved. The caller may try again.")
        reason = f"That AE title is listed only for {', '.join(listed)}."
        return AssociationRejection(CALLING_AE_UNKNOWN, reason)
    if request.called_ae_title != config.ae_title:
        reason = f"The called AE title was {request.called_ae_title!r}, but this node is {config.ae_title}."
        return AssociationRejection(CALLED_AE_UNKNOWN, reason)
    return None


def negotiate(request: AssociationRequest, *, may_report: bool) -> list[PresentationContext]:
    """Give each proposed context a result. The node accepts commitment reports, but never commits itself."""
    role = request.commitment_role  # some archives propose no role when they send a report
    accepts_reports = may_report and (role is None or bool(role.scp_role))
    return [_negotiate_context(context, accepts_reports) for context in request.contexts]


def inferior(contexts: Collection[PresentationContext]) -> list[PresentationContext]:
    """Return those of the accepted contexts whose class is also accepted in a better transfer syntax."""
    offered = {(context.abstract_syntax, context.transfer_syntax[0]) for context in contexts}

    def has_better(sop_class: UID | None, syntax: UID) -> bool:
        return any((sop_class, better) in offered for better in _better_syntaxes(sop_class, syntax))

    return [each for each in contexts if has_better(each.abstract_syntax, each.transfer_syntax[0])]


def encode_acceptance(request: AssociationRequest, results: list[PresentationContext]) -> bytes:
    reply = A_ASSOCIATE()
    reply.application_context_name = APPLICATION_CONTEXT
    reply.calling_ae_title, reply.called_ae_title = request.calling_ae_title, request.called_ae_title
    reply.presentation_context_definition_results_list = results
    reply.maximum_length_received = MAX_PDU_BYTES
    reply.implementation_class_uid = PYNETDICOM_IMPLEMENTATION_UID
    if request.commitment_role and any(c.abstract_syntax == STORAGE_COMMITMENT for c in accepted(results)):
        reply.user_information.append(build_role(STORAGE_COMMITMENT, scu_role=False, scp_role=True))
    return A_ASSOCIATE_AC(reply).encode()


def accepted(results: Iterable[PresentationContext]) -> list[PresentationContext]:
    return [context for context in results if context.result == ACCEPTED]


def _better_syntaxes(sop_class: UID | None, syntax: UID) -> Collection[UID]:
    """Return the syntaxes in which more could be analysed. Any other refusal would only block a router."""
    if syntax not in DECODABLE and sop_class in (*CT_CLASSES, *RADIOGRAPH_CLASSES):
        return DECODABLE
    if syntax not in LOSSLESS and sop_class in CT_CLASSES:
        return LOSSLESS_FORMS.get(syntax, LOSSLESS)
    return ()


def _is_storage_class(sop_class: UID) -> bool:
    is_unknown = sop_class.name == sop_class  # a private class, or one newer than pydicom
    return is_unknown or ("Storage" in sop_class.name and "Commitment" not in sop_class.name)


def _negotiate_context(proposed: PresentationContext, accepts_reports: bool) -> PresentationContext:
    """Accept any storage class, with the first lossless syntax, else the first decodable, else the first."""
    sop_class, syntaxes = proposed.abstract_syntax, proposed.transfer_syntax
    reply = PresentationContext()
    reply.context_id, reply.abstract_syntax, reply.result = proposed.context_id, sop_class, ACCEPTED
    if sop_class == STORAGE_COMMITMENT and accepts_reports:
        syntaxes = [syntax for syntax in syntaxes if syntax in OUTBOUND_SYNTAXES]
    elif not sop_class or not (sop_class == VERIFICATION or _is_storage_class(sop_class)):
        reply.result = CLASS_NOT_SUPPORTED
    if not syntaxes:
        reply.result, syntaxes = reply.result or SYNTAX_NOT_SUPPORTED, [uid.ImplicitVRLittleEndian]
    reply.transfer_syntax = [max(syntaxes, key=lambda syntax: (syntax in LOSSLESS, syntax in DECODABLE))]
    return reply
