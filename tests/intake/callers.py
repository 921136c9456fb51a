"""The listener and its test clients: DCMTK's programs, and a raw socket with PDUs built here."""

import socket
import struct
import subprocess
from contextlib import contextmanager
from functools import partial
from io import BytesIO

from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, build_context
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import decode, encode
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE

from node.config import load_config
from node.delivery.commitment import record_report
from node.dimse.listener import Listener
from tests.peers import LOOPBACK, system_program, write_config

ACCEPTED, DATA, ABORT = 2, 4, 7
COMMAND, LAST = 1, 2


def listening(bench):
    return Listener(bench.site, bench.intake, partial(record_report, bench.site)).listening()


def dcmtk(program, port, *arguments, calling="PACS"):
    """Return whether one of DCMTK's programs succeeded."""
    command = [system_program(program), "-aet", calling, "-aec", "PARENCHYMA", LOOPBACK, str(port)]
    return subprocess.run([*command, *arguments], capture_output=True, timeout=60).returncode == 0


def reload(bench, **settings):
    bench.site.config = load_config(write_config(bench.config_file.parent, 1, **settings), bench.analyzers)


def association_request(max_pdu_bytes=0):
    request, context = A_ASSOCIATE(), build_context(CTImageStorage, ExplicitVRLittleEndian)
    context.context_id = 1
    request.application_context_name = "1.2.840.10008.3.1.1.1"
    request.calling_ae_title, request.called_ae_title = "PACS", "PARENCHYMA"
    request.presentation_context_definition_list = [context]
    request.maximum_length_received = max_pdu_bytes
    request.implementation_class_uid = PYNETDICOM_IMPLEMENTATION_UID
    return A_ASSOCIATE_RQ(request).encode()


def store_command(image, message_id=1):
    request, message = C_STORE(), C_STORE_RQ()
    request.MessageID, request.Priority, request.DataSet = message_id, 0, BytesIO(b"..")
    request.AffectedSOPClassUID, request.AffectedSOPInstanceUID = image.SOPClassUID, image.SOPInstanceUID
    message.primitive_to_message(request)
    return encode(message.command_set, True, True)


def data_set(image):
    return encode(image, False, True)


def pdv(control, value, context_id=1):
    return struct.pack(">LBB", len(value) + 2, context_id, control) + value


def data_pdu(*pdvs):
    return struct.pack(">BxL", DATA, sum(map(len, pdvs))) + b"".join(pdvs)


def store_pdus(image):
    return data_pdu(pdv(COMMAND | LAST, store_command(image))) + data_pdu(pdv(LAST, data_set(image)))


def connect(port, source=LOOPBACK):
    return socket.create_connection((LOOPBACK, port), timeout=60, source_address=(source, 0))


@contextmanager
def associated(port, max_pdu_bytes=0):
    with connect(port) as connection:
        connection.sendall(association_request(max_pdu_bytes))
        assert read_pdu(connection)[0] == ACCEPTED
        yield connection


def read_pdu(connection):
    kind, size_bytes = struct.unpack(">BxL", connection.recv(6, socket.MSG_WAITALL))
    body = b""
    while len(body) < size_bytes:
        part = connection.recv(size_bytes - len(body))
        assert part
        body += part
    return kind, body


def read_response(connection, max_pdu_bytes=0):
    command, control = b"", 0
    while not control & LAST:
        kind, body = read_pdu(connection)
        assert kind == DATA
        assert len(body) <= (max_pdu_bytes or len(body))
        command, control = command + body[6:], body[5]
    return decode(BytesIO(command), True, True)
