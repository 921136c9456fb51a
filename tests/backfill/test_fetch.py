"""Back-fills from a real Orthanc, by C-FIND with C-MOVE and by QIDO with WADO."""

from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
from pydicom.uid import generate_uid

from node.backfill import web_source
from node.backfill.fetcher import Fetcher
from node.ledger import fetches, jobs
from node.retention import purge
from tests.intake.callers import listening
from tests.node import tiny
from tests.node.bench import Bench, run
from tests.peers import LOOPBACK, Orthanc, Serve, free_port, wait_for, write_config

DICOMWEB = {"Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"]}
STUDIES = {
    "A1": {"StudyDate": "20240101", "PatientID": "ANNA"},
    "A10": {"StudyDate": "20240102", "PatientID": "ANNA-2"},
    "B 2&x=Ö": {"StudyDate": "20240102", "PatientID": "ANNA"},
    "MR3": {"StudyDate": "20240102", "PatientID": "ANNA", "Modality": "MR"},
    "LATE": {"StudyDate": "20240104", "PatientID": "BEN"},
}
UIDS = {accession: generate_uid() for accession in STUDIES}
IMAGES = {a: tiny.make_series(UIDS[a], AccessionNumber=a, **tags) for a, tags in STUDIES.items()}
JANUARY = ("--since", "2024-01-01", "--until", "2024-01-05")


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("orthanc"), DICOMWEB | {"DefaultEncoding": "Utf8"}) as orthanc:
        for images in IMAGES.values():
            for image in images:
                orthanc.call("POST", "/instances", tiny.as_bytes(image))
        yield orthanc


@pytest.fixture
def make_bench(orthanc, tmp_path):
    """A node that Orthanc knows, with Orthanc as the peers `pacs` and `web`."""

    def make(**settings):
        peers = {
            "pacs": {"ae_title": orthanc.ae_title, "host": LOOPBACK, "port": orthanc.dicom_port},
            "web": {"url": f"http://{LOOPBACK}:{orthanc.http_port}/dicom-web"},
            "down": {"ae_title": "DOWN", "host": LOOPBACK, "port": free_port()},
        }
        bench = Bench(tmp_path, peers=peers, **settings)
        stack.enter_context(closing(bench.ledger))
        orthanc.add_node(stack.enter_context(listening(bench)))
        bench.fetcher = Fetcher(bench.site, bench.intake)
        return bench

    with ExitStack() as stack:
        yield make


@pytest.fixture
def bench(make_bench):
    return make_bench()


def fetch(bench, *arguments):
    result = run("studies", "fetch", *arguments, "--config", bench.config_file)
    bench.now += timedelta(minutes=5)  # the command uses the real clock
    return result


def run_fetcher(bench):
    """Run the fetcher until it would wait, and return how many studies it tried."""
    return len(list(iter(bench.fetcher.fetch_next, False)))


def images_of(bench, accession):
    return sum(series.images for series in bench.report(UIDS[accession]).series)


@pytest.mark.parametrize("peer", ["pacs", "web"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--accession", "A1", "--accession", "LATE"), ["LATE", "A1"]),
        (("--patient", "ANNA"), ["B 2&x=Ö", "A1"]),
        (("--patient", "ANNA", "--since", "20240102", "--modality", "mr"), ["MR3"]),
        (("--since", "2024-01-03", "--until", "2024-01-04"), ["LATE"]),
    ],
)
def test_a_search_finds_exactly_the_studies_asked_for(bench, peer, options, expected):
    lines = fetch(bench, "--from", peer, "--dry-run", *options).output.splitlines()
    assert [line.split()[-1] for line in lines[1:]] == [UIDS[accession] for accession in expected]
    assert run_fetcher(bench) == 0


def test_an_accession_number_may_contain_any_character(bench):
    """C-FIND only: Debian's Orthanc matches no QIDO value that needs percent-encoding."""
    assert UIDS["B 2&x=Ö"] in fetch(bench, "--from", "pacs", "--dry-run", "--accession", "B 2&x=Ö").output


def test_a_long_result_list_is_read_page_by_page(bench, monkeypatch):
    monkeypatch.setattr(web_source, "PAGE_STUDIES", 1)
    assert "Found 4 in web" in fetch(bench, "--from", "web", "--dry-run", *JANUARY).output


@pytest.mark.parametrize("peer", ["pacs", "web"])
def test_a_fetched_study_is_analysed_at_once_and_its_results_are_held(bench, peer):
    fetch(bench, "--from", peer, "--accession", "A1")
    assert run_fetcher(bench) == 1
    assert images_of(bench, "A1") == tiny.SLICES
    bench.finish(bench.claim(after_seconds=0))
    assert bench.report(UIDS["A1"]).state == "held"
    assert bench.deliver() == []
    assert fetch(bench).output == f"{peer}: 1 retrieved.\n"


def test_results_are_sent_when_the_fetch_has_the_send_option(bench):
    fetch(bench, "--from", "web", "--accession", "A1", "--send")
    run_fetcher(bench)
    bench.analyse()
    assert {dataset.Modality for dataset in bench.deliver()} >= {"SR", "SEG"}


def test_at_most_two_studies_are_in_flight_and_none_is_fetched_while_new_work_waits(bench):
    fetch(bench, "--from", "web", *JANUARY)
    assert run_fetcher(bench) == 2
    bench.analyse()
    bench.receive(tiny.make_pair(new := generate_uid()))
    bench.now += timedelta(minutes=5)
    bench.do(jobs.advance, 3)
    assert run_fetcher(bench) == 0
    first = bench.claim()
    assert first.study_uid == new
    bench.finish(first)
    assert run_fetcher(bench) == 1


def test_repeating_the_command_requests_only_the_missing_studies(bench):
    bench.receive(IMAGES["LATE"])
    fetch(bench, "--from", "web", "--accession", "A1")
    output = fetch(bench, "--from", "web", *JANUARY).output
    assert "Found 4 in web, of which 2 to fetch." in output
    assert "without --again" in output
    assert "of which 4 to fetch." in fetch(bench, "--from", "web", "--again", "--dry-run", *JANUARY).output


def test_the_again_option_fetches_a_study_that_retention_has_purged(bench):
    bench.now -= timedelta(days=1)
    bench.analyse(IMAGES["A1"])
    bench.deliver()
    assert purge(bench.site, UIDS["A1"])
    bench.now += timedelta(days=1)
    fetch(bench, "--from", "web", "--again", "--accession", "A1")
    run_fetcher(bench)
    assert len(bench.stored_files()) == tiny.SLICES


def test_a_requested_study_that_is_sent_to_the_node_first_is_new_work(bench):
    fetch(bench, "--from", "web", "--accession", "A1")
    bench.receive(IMAGES["A1"])
    run_fetcher(bench)
    bench.analyse()
    assert bench.deliver()


def test_an_interrupted_retrieval_is_finished_first(bench):
    fetch(bench, "--from", "pacs", *JANUARY)
    assert bench.do(fetches.begin, UIDS["A1"])
    bench.receive(IMAGES["A1"][:3])
    assert bench.fetcher.fetch_next()
    assert images_of(bench, "A1") == tiny.SLICES


def test_an_unreachable_peer_costs_no_attempt_and_delays_no_other_peer(bench):
    bench.do(fetches.request, [UIDS["A10"]], "down", "test", send=False)
    fetch(bench, "--from", "web", "--accession", "A1")
    assert run_fetcher(bench) == 2
    down, web = fetch(bench).output.splitlines()
    assert down.startswith("down: 1 wanted. DOWN at")
    assert web == "web: 1 retrieved."
    assert fetch(bench, "--cancel").output == "Back-fills cancelled: 1.\n"


@pytest.mark.parametrize("peer", ["pacs", "web"])
def test_a_study_that_the_peer_has_lost_fails_after_its_attempts(make_bench, peer):
    bench = make_bench(limits={"attempts": 2})
    bench.do(fetches.request, [generate_uid()], peer, "test", send=False)
    for expected in ("wanted", "failed"):
        assert run_fetcher(bench) == 1
        assert fetch(bench).output.startswith(f"{peer}: 1 {expected}. ")
    assert run_fetcher(bench) == 0


def test_a_back_fill_stops_before_it_fills_the_disk(make_bench):
    bench = make_bench(retention={"headroom_mb": 2**40})
    fetch(bench, "--from", "web", *JANUARY)
    run_fetcher(bench)
    assert bench.stored_files() == []
    assert "Waiting for limits.reserve_mb" in fetch(bench).output


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (("--from", "pacs", "--patient", "*"), 2, "whole value"),
        (("--from", "pacs", "--accession", " "), 2, "whole value"),
        (("--from", "pacs", "--since", "2024-02-01", "--until", "2024-01-01"), 2, "ten years"),
        (("--patient", "ANNA"), 2, "pacs, web"),
        (("--from", "pacs", "--patient", "NOBODY"), 1, "pacs has no such study"),
        (("--from", "down", "--patient", "ANNA"), 1, "DOWN at"),
    ],
)
def test_a_fetch_that_cannot_work_says_why(bench, options, code, message):
    result = fetch(bench, *options)
    assert (result.exit_code, message in result.output) == (code, True), result.output


@pytest.mark.slow
def test_a_back_fill_resumes_after_the_node_is_killed(orthanc, tmp_path):
    port = free_port()
    config_file = write_config(tmp_path, orthanc.dicom_port, orthanc.ae_title, dicom={"port": port})
    orthanc.add_node(port)
    with Serve(config_file, tiny.installed(tmp_path)) as node:
        node.studies("fetch", *JANUARY)
        node.wait_for_log("began to arrive")
        node.stop(9)
    with Serve(config_file, tiny.installed(tmp_path)) as node:
        wait_for(lambda: node.studies("list").count(" held ") == 4, 120)
        assert node.studies("fetch") == "pacs: 4 retrieved.\n"
    assert len(orthanc.call("GET", "/instances")) == len(STUDIES) * tiny.SLICES
