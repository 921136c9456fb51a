"""Tiny CT studies of one patient over the years, and what a PACS shows of their comparisons."""

import re

from pydicom.uid import generate_uid

from tests.identity.steps import not_withdrawn
from tests.node import tiny


class Scan:
    """One study. Its year sets its density, so that no two years have the same figures."""

    def __init__(self, year, **attributes):
        self.uid, self.date = generate_uid(), f"{year}-03-01"
        tags = {"StudyDate": f"{year}0301", "SeriesDescription": tiny.VISIT} | attributes
        series = tiny.make_series(self.uid, hu=-800 - 9 * (year - 2015), **tags)
        self.images = tiny.with_noise(series, int(self.uid[-9:].replace(".", "")))


def is_comparison(dataset):
    return "follow-up" in dataset.SeriesDescription.lower()


def prior_date(report):
    texts = " ".join(each.value for each in report.iterall() if each.keyword == "TextValue")
    return re.search(r"since the CT of ([\d-]+)", texts)[1]


def latest_reports(objects):
    """Return, by study UID, the SR of the highest version of a comparison that no page withdraws."""
    reports = [each for each in not_withdrawn(objects) if is_comparison(each) and each.Modality == "SR"]
    assert len({(each.StudyInstanceUID, each.SeriesNumber) for each in reports}) == len(reports)
    return {each.StudyInstanceUID: each for each in sorted(reports, key=lambda each: each.SeriesNumber)}


def standing(objects):
    return {study_uid: prior_date(report) for study_uid, report in latest_reports(objects).items()}


def settle(harness, *scans):
    """Receive each scan, and finish all work. Return the comparisons that then stand in the PACS."""
    for scan in scans or [None]:
        harness.receive(scan.images if scan else ())
        while assignment := harness.claim():
            harness.finish(assignment)
        review(harness)
        for destination in harness.received:
            harness.send(destination)
    review(harness)
    return standing(harness.received["pacs"].values())


def review(harness):
    """One study's review marks the others for the next."""
    for _ in range(2):
        harness.review()


def comparisons_of(harness, scan):
    return [result for result in harness.report(scan.uid).results if result.is_comparison]
