"""Nonstandard association requests, as real devices send them, and other unusual but harmless input."""

import socket
import struct

import pytest
from pydicom import uid as uids

from tests.intake import callers
from tests.node import tiny

CT, EXPLICIT = b"1.2.840.10008.5.1.4.1.1.2", b"1.2.840.10008.1.2.1"


def item(kind, value):
    return struct.pack(">BxH", kind, len(value)) + value


def context(number, sop_class=CT, syntaxes=(EXPLICIT,)):
    return item(
        0x20, bytes((number, 0, 0, 0)) + item(0x30, sop_class) + b"".join(item(0x40, s) for s in syntaxes)
    )


CONTEXT, IMPLEMENTATION = context(1), item(0x52, b"1.2.3")


def request(calling=b"PACS", called=b"PARENCHYMA", pad=b" ", contexts=CONTEXT, user=IMPLEMENTATION):
    body = b"\0\1\0\0" + called.ljust(16, pad) + calling.ljust(16, pad) + bytes(32)
    body += (
        item(0x10, b"1.2.840.10008.3.1.1.1")
        + contexts
        + item(0x50, item(0x51, struct.pack(">L", 16384)) + user)
    )
    return struct.pack(">BxL", 1, len(body)) + body


UNUSUAL_REQUESTS = {
    "plain": request(),
    "leading spaces": request(calling=b"  PACS"),
    "no implementation UID": request(user=b""),
    "empty implementation UID": request(user=item(0x52, b"")),
    "titles padded with NUL": request(pad=b"\0"),
    "version name padded with NUL": request(user=IMPLEMENTATION + item(0x55, b"SCANNER_1\0")),
    "version name of 17 characters": request(user=IMPLEMENTATION + item(0x55, b"VENDOR_PACS_12.34")),
    "version name with a backslash": request(user=IMPLEMENTATION + item(0x55, b"V1\\2")),
    "version name in Latin-1": request(user=IMPLEMENTATION + item(0x55, b"R\xf6ntgen")),
    "unknown user item": request(user=IMPLEMENTATION + item(0x5F, b"ab")),
    "user identity": request(user=IMPLEMENTATION + item(0x58, b"\2\1\0\1u\0\1p")),
    "user identity with no passcode": request(user=IMPLEMENTATION + item(0x58, b"\2\0\0\1u\0\0")),
    "asynchronous window": request(user=IMPLEMENTATION + item(0x53, b"\0\0\0\0")),
    "both roles": request(user=IMPLEMENTATION + item(0x54, struct.pack(">H", len(CT)) + CT + b"\1\1")),
    "neither role": request(user=IMPLEMENTATION + item(0x54, b"\0\3" + b"1.2" + b"\0\0")),
    "extended negotiation": request(
        user=IMPLEMENTATION + item(0x56, struct.pack(">H", len(CT)) + CT + b"\2\0\0\0\0\0")
    ),
    "UIDs padded with NUL": request(contexts=context(1, CT + b"\0", [EXPLICIT + b"\0"])),
    "UIDs padded with a space": request(contexts=context(1, CT + b" ", [EXPLICIT + b" "])),
    "an empty syntax in another context": request(contexts=context(1) + context(3, syntaxes=[b""])),
    "an empty class in another context": request(contexts=context(1) + context(3, b"")),
    "128 contexts": request(contexts=b"".join(context(n) for n in range(1, 256, 2))),
}


@pytest.mark.parametrize("name", UNUSUAL_REQUESTS)
def test_an_unusual_request_from_a_listed_peer_is_accepted(listen, uid, name):
    _, port = listen()
    with callers.connect(port) as connection:
        connection.sendall(UNUSUAL_REQUESTS[name])
        assert connection.recv(1, socket.MSG_PEEK) == bytes([callers.ACCEPTED])
        callers.read_pdu(connection)
        connection.sendall(callers.store_pdus(tiny.make_series(uid, slices=1)[0]))
        assert callers.read_response(connection).Status == 0


def test_a_name_server_that_is_down_gives_a_transient_rejection(listen, monkeypatch):
    _, port = listen(peers={"pacs": {"ae_title": "PACS", "host": "localhost", "port": 1}})
    real = socket.getaddrinfo

    def down(host, *arguments, **options):
        if host == "localhost":
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", down)
    with callers.connect(port) as connection:
        connection.sendall(request())
        kind, body = callers.read_pdu(connection)
    assert (kind, body[1]) == (3, 2)


def radiograph(uid):
    kind = {"SOPClassUID": uids.DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    return tiny.make_series(uid, slices=1, **kind)[0]


def test_a_radiograph_truncated_in_its_header_is_not_acknowledged(listen, uid):
    _, port = listen()
    image = radiograph(uid)
    whole = callers.data_set(image)
    cut = whole[: whole.index(b"\x20\x00\x32\x00DS") + 10]  # within ImagePositionPatient
    with callers.associated(port) as connection:
        command = callers.pdv(callers.COMMAND | callers.LAST, callers.store_command(image))
        connection.sendall(callers.data_pdu(command, callers.pdv(callers.LAST, cut)))
        assert callers.read_response(connection).Status == 0xC000
