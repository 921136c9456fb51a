"""A research score leaves the node only while the config allows it."""

import re

import pytest

from node.delivery.worker import DeliveryWorker
from tests.node import tiny
from tests.node.bench import run
from tests.peers import write_config

RESEARCH = {"Research: Tiny score Grad-CAM", "Research: Tiny score SR"}
VALIDATED = {"Other score Grad-CAM", "Other score SR"}
MEASUREMENTS = {"Lungs SEG", "Tiny SR", "Tiny report", "Tiny overlay"}


@pytest.fixture
def start(make_bench, pacs):
    """Start the node again, on the same data directory."""
    return lambda analyzer=tiny.TinyScored, **settings: make_bench(
        pacs_port=pacs.port, analyzers=[analyzer()], **settings
    )


def arriving(delivery_worker, pacs):
    pacs.stored.clear()
    while delivery_worker.deliver_next():
        pass
    return {dataset.SeriesDescription for dataset in pacs.stored}


def studies(bench, *arguments):
    return run("studies", *arguments, "--config", bench.config_file)


@pytest.mark.parametrize(
    ("allowed", "research"), [(True, RESEARCH), (("trial",), RESEARCH), (("other",), set())]
)
def test_a_research_score_is_sent_if_all_are_allowed_or_its_model_is_named(
    start, pacs, uid, allowed, research
):
    bench = start()
    bench.analyse(tiny.make_pair(uid), research_scores=allowed)
    config = bench.config.model_copy(update={"research_scores": allowed})

    bench.site.config = config
    delivery_worker = DeliveryWorker("pacs", bench.site)
    assert arriving(delivery_worker, pacs) == MEASUREMENTS | VALIDATED | research
    assert ("held back" in (bench.report(uid).reason or "")) == (not research)


def test_by_default_it_is_held_back_and_doing_as_the_ledger_says_sends_it(start, pacs, uid):
    bench = start()
    bench.analyse(tiny.make_pair(uid))
    assert arriving(bench.delivery_worker, pacs) == MEASUREMENTS | VALIDATED
    advice = (
        r"done.* held back.* research_scores to true or \[trial\].* `parenchyma studies release --research`"
    )
    assert re.search(advice, studies(bench, "list").output)
    shown = studies(bench, "show", uid).output
    assert re.search(advice, shown)
    assert all(text in shown for text in ("Tiny score 0.62", "research only", "ab" * 32, "pacs: 2 held back"))

    refused = studies(bench, "release", "--research", uid)
    assert (refused.exit_code, bench.due()) == (1, [])
    assert "set research_scores" in refused.output

    bench = start(research_scores=True)
    assert arriving(bench.delivery_worker, pacs) == set()  # a change of config sends no backlog
    assert studies(bench, "release", "--research", uid).exit_code == 0
    bench.claim()  # time passes
    assert arriving(bench.delivery_worker, pacs) == RESEARCH
    assert (bench.report(uid).state, bench.report(uid).reason) == ("done", None)


@pytest.mark.parametrize(("when_made", "when_sent"), [(False, False), (False, True), (True, False)])
def test_a_plain_release_or_retry_never_lets_one_out(start, pacs, uid, when_made, when_sent):
    start(delivery="hold", research_scores=when_made).analyse(tiny.make_pair(uid))
    bench = start(delivery="hold", research_scores=when_sent)

    arrived = set()
    for command in ("retry", "release", "retry", "release"):
        studies(bench, command, uid)
        bench.claim()
        arrived |= arriving(bench.delivery_worker, pacs)
    assert arrived == MEASUREMENTS | VALIDATED
    assert bench.report(uid).results[0].held_back == ("trial",)


def test_the_running_node_decides_and_not_a_config_file_edited_since(start, pacs, uid, tmp_path):
    bench = start(tiny.TinyScoreAlone)
    bench.analyse(tiny.make_pair(uid))
    write_config(tmp_path, pacs.port, research_scores=True)
    assert studies(bench, "release", "--research", uid).exit_code == 0

    assert (arriving(bench.delivery_worker, pacs), pacs.proposed) == (set(), [])
    report = bench.report(uid)
    assert report.state == "done"
    assert "restart the node" in report.reason
    assert "the running node does not allow it" in report.events[-1].message


def test_a_score_that_never_left_is_cancelled_rather_than_replaced(start, uid):
    start(tiny.TinyScoreAlone).analyse(pair := tiny.make_pair(uid))
    bench = start(tiny.TinyScoreAlone, research_scores=True)
    bench.analyse(tiny.changed(pair, PatientID="MERGED"))

    assert bench.versions(uid) == [("tiny_pair", None, "cancelled"), ("tiny_pair", 1, "current")]
    assert [result.held_back for result in bench.report(uid).results] == [(), ()]
    assert {dataset.PatientID for dataset in bench.deliver()} == {"MERGED"}


@pytest.mark.parametrize(("analyzer", "count"), [(tiny.TinyScored, 3), (tiny.TinyScoreAlone, 1)])
def test_each_sr_of_a_replacement_names_its_own_predecessor(start, uid, analyzer, count):
    bench = start(analyzer, research_scores=True)
    *early, late = tiny.make_pair(uid)
    versions = []
    for images in (early, [late]):
        bench.analyse(images)
        versions.append([dataset for dataset in bench.deliver() if dataset.Modality == "SR"])

    named = [sr.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0] for sr in versions[1]]
    assert [series.SeriesInstanceUID for series in named] == [sr.SeriesInstanceUID for sr in versions[0]]
    assert len(named) == count


def test_the_ledger_keeps_each_score_with_its_result(start, uid):
    bench = start()
    bench.analyse(tiny.make_pair(uid))

    (result,) = bench.report(uid).results
    assert [(s["model"], s["evidence"], s["score"], s["finding"]) for s in result.scores] == [
        ("trial", "research", 0.625, None),
        ("proven", "validated", 0.625, True),
    ]
