"""How the listener reads PDUs and commands: any valid framing, damaged streams, and senders that stall."""

import random
import select
import socket
import struct
import tracemalloc
from contextlib import suppress
from itertools import pairwise

import pytest
from pydicom import dcmread
from pynetdicom.dsutils import split_dataset

from tests.intake.callers import (
    ABORT,
    COMMAND,
    LAST,
    associated,
    association_request,
    connect,
    data_pdu,
    data_set,
    pdv,
    read_pdu,
    read_response,
    reload,
    store_command,
    store_pdus,
)
from tests.node.tiny import make_series
from tests.peers import send, wait_for


def split_randomly(whole, rng):
    """Some of the pieces may be empty."""
    cuts = sorted(rng.choices(range(len(whole) + 1), k=rng.randrange(6)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def fragments(control, whole, rng):
    *pieces, last = split_randomly(whole, rng)
    return [*(pdv(control, piece) for piece in pieces), pdv(control | LAST, last)]


def damaged(whole, rng):
    start = rng.randrange(min(len(whole), rng.choice([30, 200, 400, len(whole)])))
    noise = rng.choice([rng.randbytes(rng.randrange(1, 5)), b"\xff" * 4, bytes(4)])
    return whole[:start] + noise + whole[start + rng.choice([0, len(noise), len(noise), 9999]) :]


def send_and_drain(connection, stream):
    with suppress(OSError):  # the node may disconnect first
        connection.sendall(stream)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(2**16):
            pass


def scratch_is_empty(bench):
    return wait_for(lambda: not any(bench.site.data.scratch.iterdir()))


@pytest.mark.parametrize("max_pdu_bytes", [0, 25])
def test_any_valid_framing_stores_the_same_bytes_and_answers_in_order(listen, uid, max_pdu_bytes):
    (bench, port), rng, images = listen(), random.Random(max_pdu_bytes), make_series(uid, slices=30)
    pdvs = []
    for number, image in enumerate(images):
        pdvs += fragments(COMMAND, store_command(image, number), rng) + fragments(0, data_set(image), rng)
    ends = sorted({*rng.sample(range(1, len(pdvs)), len(pdvs) // 2), 0, len(pdvs)})
    stream = b"".join(data_pdu(*pdvs[start:end]) for start, end in pairwise(ends))

    with associated(port, max_pdu_bytes) as connection:
        for piece in split_randomly(stream, rng):
            connection.sendall(piece)
        responses = [read_response(connection, max_pdu_bytes) for _ in images]

    assert [(r.MessageIDBeingRespondedTo, r.AffectedSOPInstanceUID, r.Status) for r in responses] == [
        (number, image.SOPInstanceUID, 0) for number, image in enumerate(images)
    ]
    for path, image in zip(bench.stored_files(), images, strict=True):
        meta, start = split_dataset(path)
        assert path.read_bytes()[start:] == data_set(image)
        assert meta.MediaStorageSOPInstanceUID == image.SOPInstanceUID
        assert meta.FileMetaInformationGroupLength == start - 144


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rounds", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_damaged_streams_raise_nothing_and_leave_no_file_outside_the_ledger(listen, uid, caplog, rounds):
    (bench, port), rng = listen(), random.Random(rounds)
    image, after = make_series(uid, slices=2)
    request, store = association_request(), store_pdus(image)
    for _ in range(rounds):
        with connect(port) as connection:
            send_and_drain(connection, damaged(request, rng) + store)
        with connect(port) as connection:
            send_and_drain(connection, request + damaged(store, rng))

    assert send(port, [after]) == [0]
    assert scratch_is_empty(bench)
    assert all(
        bench.site.is_recorded(str(path.relative_to(bench.site.data.root))) for path in bench.stored_files()
    )
    assert [
        record.exc_text for record in caplog.records if record.name.startswith("node") and record.exc_info
    ] == []


def test_an_image_cut_off_at_any_byte_is_not_kept(listen, uid):
    bench, port = listen()
    stream = store_pdus(make_series(uid)[0])
    for end in [*random.Random(0).sample(range(len(stream)), 30), len(stream) - 1]:
        with associated(port) as connection:
            send_and_drain(connection, stream[:end])
    assert scratch_is_empty(bench)
    assert bench.stored_files() == []


@pytest.mark.parametrize(
    "stream",
    [
        lambda command: data_pdu(pdv(LAST, b"data")),
        lambda command: data_pdu(pdv(COMMAND | LAST, command, context_id=3)),
        lambda command: data_pdu(pdv(COMMAND | LAST, command), pdv(LAST, b"data", context_id=3)),
        lambda command: data_pdu(pdv(COMMAND | LAST, command), pdv(COMMAND | LAST, command)),
        lambda command: data_pdu(pdv(COMMAND, bytes(2**15))),
        lambda command: struct.pack(">BxL", 4, 8) + pdv(COMMAND | LAST, command),
        lambda command: association_request(),
    ],
    ids=["no command", "no context", "two contexts", "two commands", "endless command", "overlong", "again"],
)
def test_a_protocol_violation_aborts_the_association(listen, uid, stream):
    bench, port = listen()
    with associated(port) as connection:
        connection.sendall(stream(store_command(make_series(uid, slices=1)[0])))
        assert read_pdu(connection)[0] == ABORT
    assert bench.stored_files() == []


def test_an_oversized_object_is_refused_before_it_ends_and_takes_no_memory(listen, uid):
    bench, port = listen(limits={"object_mb": 16})
    image, piece = make_series(uid, slices=1)[0], bytes(2**20)
    with associated(port) as connection:
        connection.sendall(data_pdu(pdv(COMMAND | LAST, store_command(image))))
        connection.sendall(struct.pack(">BxLLBB", 4, 64 * len(piece) + 6, 64 * len(piece) + 2, 1, 0))
        tracemalloc.start()
        try:
            for _ in range(64):
                connection.sendall(piece)
            refusal, (_, peak_bytes) = read_response(connection), tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (refusal.Status, refusal.ErrorComment) == (0xA700, "The object is over limits.object_mb (16).")
        assert peak_bytes < 2 * 2**20
        assert bench.stored_files() == []

        connection.sendall(data_pdu(pdv(LAST, b"")) + store_pdus(image))
        assert read_response(connection).Status == 0


def trickle(connection, pieces):
    """Send slowly. Return whether the node responded or disconnected before the last piece."""
    for piece in pieces:
        if select.select([connection], [], [], 0.02)[0]:
            return True
        connection.sendall(piece)
    return False


def test_a_caller_that_trickles_its_association_request_is_dropped(listen, caplog):
    _, port = listen(limits={"idle_seconds": 0.3})
    with connect(port) as connection:
        assert trickle(connection, [struct.pack(">BxL", 1, 9999), *[b"\0"] * 3000])
    assert wait_for(lambda: "silent or too slow" in caplog.text)


@pytest.mark.parametrize(
    "pieces",
    [[struct.pack(">BxLLBB", 4, 9999, 9995, 1, 0), *[b"\0"] * 3000], [data_pdu(pdv(0, b"\0\0"))] * 3000],
    ids=["bytes", "whole PDUs"],
)
def test_a_sender_that_trickles_an_image_is_dropped(listen, uid, pieces):
    bench, port = listen()
    with associated(port) as connection:
        reload(bench, limits={"idle_seconds": 0.3})
        connection.sendall(data_pdu(pdv(COMMAND | LAST, store_command(make_series(uid, slices=1)[0]))))
        assert trickle(connection, pieces)
        assert read_pdu(connection)[0] == ABORT
    assert bench.stored_files() == []


@pytest.mark.slow
def test_a_slow_link_may_take_longer_than_the_idle_time_over_one_image(listen, uid):
    bench, port = listen(limits={"idle_seconds": 3})
    (image,) = make_series(uid, slices=1, size=1024)
    stream = store_pdus(image)
    with associated(port) as connection:
        assert not trickle(
            connection, [stream[start : start + 10_000] for start in range(0, len(stream), 10_000)]
        )
        assert read_response(connection).Status == 0
    assert [dcmread(path).PixelData for path in bench.stored_files()] == [image.PixelData]
