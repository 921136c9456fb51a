"""Follow-ups through a real Orthanc and `parenchyma serve`."""

import pytest

from tests.node import tiny
from tests.peers import orthanc_and_node, wait_for
from tests.priors.visits import Scan, is_comparison, standing

pytestmark = pytest.mark.slow


def store(orthanc, scan):
    for image in scan.images:
        orthanc.call("POST", "/instances", tiny.as_bytes(image))


def objects_in(orthanc, *scans):
    ours = (s for scan in scans for s in orthanc.series(scan.uid) if s.get("Manufacturer") == "Parenchyma")
    return [orthanc.download(instance) for series in ours for instance in series["Instances"]]


def await_comparison(orthanc, prior, later):
    def comparisons():
        return [each for each in objects_in(orthanc, prior, later) if is_comparison(each)]

    wait_for(lambda: len(comparisons()) == 2, pause_seconds=0.3)
    assert standing(comparisons()) == {later.uid: prior.date}


def test_two_visits_in_either_order_give_one_comparison_that_a_retraction_withdraws(tmp_path):
    with orthanc_and_node(tmp_path, tiny.installed(tmp_path), quiet_seconds=0.1) as (orthanc, node):
        for order in (1, -1):
            prior, later = scans = [Scan(year, PatientID=f"P{order}") for year in (2020, 2024)]
            for scan in scans[::order]:
                store(orthanc, scan)
                orthanc.forward(scan.uid)
                wait_for(lambda scan=scan: orthanc.series(scan.uid)[1:])
            await_comparison(orthanc, prior, later)

        node.studies("retract", prior.uid)

        wait_for(lambda: not standing(objects_in(orthanc, later)), pause_seconds=0.3)
        assert sum(map(is_comparison, objects_in(orthanc, prior, later))) == 2


def test_a_prior_that_only_the_pacs_has_is_fetched_and_used(tmp_path):
    settings = {"quiet_seconds": 0.1, "fetch_priors_from": "pacs"}
    with orthanc_and_node(tmp_path, tiny.installed(tmp_path), **settings) as (orthanc, _):
        prior, later = scans = Scan(2020), Scan(2024)
        for scan in scans:
            store(orthanc, scan)

        orthanc.forward(later.uid)

        await_comparison(orthanc, prior, later)
        assert objects_in(orthanc, prior) == []
