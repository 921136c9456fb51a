"""Check the tables of docs/conformance.md against the code and against a running listener."""

import re
from pathlib import Path

import pytest
from pydicom.uid import UID, ExplicitVRLittleEndian, JPEGBaseline8Bit, JPEGLSLossless
from pynetdicom import AE, PYNETDICOM_IMPLEMENTATION_UID, build_context

from node.backfill import source
from node.backfill.source import RETURN_KEYS
from node.config.sections import Limits
from node.delivery import probe
from node.dicom_status import PROCESSING_FAILURE, REFUSALS, SendStatus, outcome_of_status
from node.dimse import client, commitment, negotiation
from node.web.dicomweb import encodings, qido, stow, wado
from tests.intake import callers
from tests.node import tiny
from tests.peers import LOOPBACK

PAGE = (Path(__file__).parents[2] / "docs/conformance.md").read_text(encoding="utf-8")


def table(heading):
    rows = re.search(rf"^#+ {heading}\n(?:[^|#\n].*\n|\n)*((?:\|.*\n)+)", PAGE, re.M)[1].splitlines()[2:]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def listed(cell):
    return [item.strip("`") for item in cell.split(", ") if item]


@pytest.fixture
def port(bench):
    with callers.listening(bench) as port:
        yield port


def associate(port, contexts):
    """Propose contexts, and return the association, released."""
    association = AE("PACS").associate(LOOPBACK, port, contexts, "PARENCHYMA")
    association.release()
    return association


def test_each_uid_has_its_standard_name():
    rows = table("Network services") + table("Transfer syntaxes")
    assert [UID(row[1]).name for row in rows] == [row[0] for row in rows]


def test_the_node_provides_the_classes_that_the_page_says_and_not_the_others(port):
    rows = table("Network services")
    association = associate(port, [build_context(row[1]) for row in rows])
    provided = {context.abstract_syntax for context in association.accepted_contexts}
    assert provided == {uid for _, uid, _, provider in rows if provider == "Yes"}


def test_the_node_uses_the_classes_and_syntaxes_that_the_page_says(bench, uid):
    used = {*probe.RESULT_CLASSES.values(), negotiation.VERIFICATION, commitment.STORAGE_COMMITMENT}
    used |= {source.FIND, source.MOVE}
    assert used == {uid for _, uid, user, _ in table("Network services") if user == "Yes"}
    assert [uid for _, uid in table("Transfer syntaxes")] == list(client.OUTBOUND_SYNTAXES)
    bench.analyse(tiny.make_pair(uid))
    assert {dataset.SOPClassUID for dataset in bench.deliver()} <= used


def test_an_association_has_the_properties_that_the_page_says(port):
    ct, private = table("Network services")[1][1], "1.2.3.4"
    lossless_last = [JPEGBaseline8Bit, JPEGLSLossless, ExplicitVRLittleEndian]
    association = associate(
        port, [build_context(ct, lossless_last), build_context(private, JPEGBaseline8Bit)]
    )
    assert [c.transfer_syntax[0] for c in association.accepted_contexts] == [JPEGLSLossless, JPEGBaseline8Bit]
    stated, acceptor = dict(table("Associations")), association.acceptor
    assert stated["Application context"] == acceptor.primitive.application_context_name
    assert int(stated["Largest PDU received as provider"]) == acceptor.maximum_length
    assert int(stated["Associations accepted at once, by default"]) == Limits().associations
    assert acceptor.implementation_class_uid == PYNETDICOM_IMPLEMENTATION_UID


def rejection(port, title):
    """Return the rejection codes when `title` is wrong. pynetdicom can miss an immediate rejection."""
    with callers.connect(port) as connection:
        connection.sendall(callers.association_request().replace(title.ljust(16), b"X".ljust(16)))
        return tuple(callers.read_pdu(connection)[1][1:])


def test_rejections_carry_the_codes_that_the_page_says(port):
    given = [rejection(port, b"PACS"), rejection(port, b"PARENCHYMA")]
    assert [tuple(map(int, row[1:])) for row in table("Rejections")] == [
        *given,
        negotiation.LOCAL_LIMIT_EXCEEDED,
        negotiation.TRANSIENT,
    ]


@pytest.mark.parametrize(
    ("column", "codes"),
    [
        (2, {PROCESSING_FAILURE, *REFUSALS.values()}),
        (3, {PROCESSING_FAILURE, *stow.FAILURE_REASONS.values()}),
    ],
)
def test_the_page_lists_every_status_of_a_store(column, codes):
    assert {int(row[0], 16) for row in table("Statuses given") if row[column] == "Yes"} == {0, *codes}


def test_a_destinations_status_has_the_effect_that_the_page_says():
    by_effect = {
        "Stored": SendStatus.STORED,
        "Retried without": SendStatus.LATER,
        "Parked": SendStatus.REFUSED,
        "Tried ten": SendStatus.ERROR,
    }
    for statuses, effect in table("Statuses received"):
        (expected,) = [expected for words, expected in by_effect.items() if effect.startswith(words)]
        assert {outcome_of_status(int(status, 16), "it").status for status in listed(statuses)} == {expected}


def test_the_page_lists_the_keys_that_a_back_fill_asks_for():
    assert tuple(key for (key,) in table("Query and retrieve")) == RETURN_KEYS


@pytest.mark.parametrize(("name", "service"), [("STOW-RS", stow), ("QIDO-RS", qido), ("WADO-RS", wado)])
def test_the_page_lists_every_web_resource(name, service):
    stated = {path for kind, paths in table("Resources") if kind == name for path in listed(paths)}
    assert stated == {route.path_format for route in service.router.routes}


def test_the_page_lists_every_search_key_and_frame_type():
    kinds = (qido.MATCHING_KEYS, qido.RETURNED_KEYS, qido.OPTIONAL_KEYS)
    stated = {level: [tuple(listed(cell)) for cell in cells] for level, *cells in table("Search keys")}
    assert stated == {level: [keys.get(level, ()) for keys in kinds] for level in qido.QueryLevel}
    stated = {name: tuple(listed(syntaxes)) for name, syntaxes in table("Compressed frames")}
    assert stated == encodings.FRAME_MEDIA_TYPES
