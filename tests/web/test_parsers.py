"""Property tests of the parsers for requests and stored files."""

import re
import zlib
from contextlib import suppress
from io import BytesIO

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr
from sqlalchemy import Text, create_engine, literal, select

from analyzers.dicom.part10 import Part10File
from node.dicomweb.multipart import MultipartError, read_parts, write_parts
from node.ledger.matching import NameMatch, WildcardMatch
from node.web.auth import user_of_header
from node.web.dicomweb.accept import parse_accept
from node.web.dicomweb.qido import MATCHING_KEYS, QueryError, QueryLevel, parse_query
from tests.web.harness import STOW

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
SQLITE = create_engine("sqlite://")


def made_of(*pieces, max_pieces=12):
    return st.lists(st.sampled_from(pieces), max_size=max_pieces).map(pieces[0][:0].join)


NEAR_BOUNDARIES = (b"\r\n", b"\r", b"\n", b"-", b"\r\n--cu", b"x--cut", b"\0", b"Type: a")
CONTENTS = st.lists(made_of(*NEAR_BOUNDARIES), min_size=1, max_size=4)


def in_chunks(body, size):
    return [body[start : start + size] for start in range(0, len(body), size)]


def framed(contents):
    return b"".join(write_parts("cut", [("application/dicom", [content]) for content in contents]))


@seeded
@given(CONTENTS, st.integers(1, 80), st.sampled_from([b"", b"\r\n", b"A preamble.\r\n"]))
def test_parts_come_back_whole_however_the_body_is_chunked(contents, size, preamble):
    chunks = in_chunks(preamble + framed(contents) + b"An epilogue.", size)

    assert [b"".join(part) for part in read_parts(STOW, chunks)] == contents
    assert len(list(read_parts(STOW, chunks))) == len(contents)  # skipped, unread


@seeded
@given(CONTENTS, st.integers(1, 80), st.integers(3, 400))
def test_a_truncated_body_raises_and_yields_only_complete_parts(contents, size, lost):
    whole = []

    with pytest.raises(MultipartError):
        whole.extend(b"".join(part) for part in read_parts(STOW, in_chunks(framed(contents)[:-lost], size)))

    assert whole == contents[: len(whole)]


@seeded
@given(
    made_of("multipart/related", ";boundary", "=", "*", '"', "cut", "é", "'", "*0"),
    made_of(*NEAR_BOUNDARIES, b"--cut"),
)
def test_any_content_type_and_body_raise_only_multipart_error(content_type, body):
    for stated in (content_type, f"multipart/related{content_type}", STOW):
        with suppress(MultipartError):
            assert all(b"".join(part) in body for part in read_parts(stated, [body]))


@pytest.mark.parametrize(
    ("beginning", "filler"),
    [(b"", b"x"), (b"--cut\r\nA: ", b"x"), (b"--cut\r\n", b"A: b\r\n"), (b"--cut", b" ")],
)
def test_endless_headers_and_padding_are_refused_early(beginning, filler):
    chunks = iter([beginning, *[filler * 1000] * 1000])

    with pytest.raises(MultipartError):
        list(read_parts(STOW, chunks))

    assert len(list(chunks)) > 800


@seeded
@given(
    made_of(
        "*/*", "multipart/related", ";type", "=", '"', ",", ";q=", "0", ".", "5", "nan", "\\", "*", "*1", "é"
    )
)
def test_any_accept_header_is_read(header):
    assert len(parse_accept(header)) <= header.count(",") + 1


def test_an_accept_header_is_ordered_by_quality():
    header = 'a/a;q=0.5, multipart/related; type="b/b,"; transfer-syntax=*, c/c;q=0, d/d;q=.9'

    assert [(w.media_type, w.syntax) for w in parse_accept(header)] == [
        ("b/b,", "*"),
        ("d/d", None),
        ("a/a", None),
    ]


@seeded
@given(st.sampled_from(["Basic ", "Bearer ", ""]), st.binary().map(lambda given: given.decode("latin-1")))
def test_arbitrary_authorization_headers_identify_no_user(scheme, credentials):
    assert user_of_header({"admin": SecretStr("the token")}, scheme + credentials) is None


NAMES = [
    *(key for keys in MATCHING_KEYS.values() for key in keys),
    "limit",
    "includefield",
    "",
    "FFFFFFFF",
    ".",
]


@settings(seeded, max_examples=200)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(NAMES), made_of("2024", "01", "-", "*", ",", ".", "٣", "\0", " ", max_pieces=4)
        ),
        max_size=2,
    )
)
def test_any_query_is_parsed_or_raises_query_error(parameters):
    with suppress(QueryError):
        query = parse_query(QueryLevel.INSTANCE, parameters)
        assert query.criteria.keys() <= {name for name, _ in parameters}
        assert query.limit >= 0


@settings(seeded, max_examples=200)
@given(made_of(*"*?%_[]\\éÉ", max_pieces=3), made_of(*"%_[]\\éÉ", max_pieces=3))
def test_a_pattern_means_the_same_in_sql_as_in_python_and_only_two_characters_are_wild(pattern, text):
    expression = "".join({"*": ".*", "?": "."}.get(each) or re.escape(each) for each in pattern)
    exact, name = WildcardMatch((pattern,)), NameMatch(pattern)
    column, folded = literal(text, Text), literal(text.casefold(), Text)

    with SQLITE.connect() as sql:
        found = sql.execute(
            select(exact.clause(column), name.clause(column), name.folded_clause(folded))
        ).one()

    assert found[0] == exact.matches(text) == bool(re.fullmatch(expression, text))
    assert found[1] == found[2] == bool(re.fullmatch(expression, text, re.IGNORECASE))


DATA_SET = bytes(range(251)) * 4000
DEFLATED = b"\2\0\x10\0UI\x16\0" + b"1.2.840.10008.1.2.1.99" + zlib.compress(DATA_SET, wbits=-15)


@settings(seeded, max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 1_100_000), st.integers(0, 400_000)), max_size=4))
def test_a_deflated_data_set_can_be_read_from_any_position(reads):
    stream = Part10File(BytesIO(DEFLATED)).stream

    for start, size in reads:
        stream.seek(start)
        assert stream.read(size) == DATA_SET[start : start + size]
