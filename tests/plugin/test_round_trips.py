"""A real Orthanc and a real `parenchyma serve`: results come back, once, whatever goes down."""

import re
import signal

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from tests.node import tiny
from tests.peers import wait_for
from tests.plugin.harness import PluginOrthanc

# Every image goes to the node, and so does a copy of each result under new UIDs.
ROUTE_EVERYTHING = """
function OnStoredInstance(instanceId, tags, metadata, origin)
  if tags['Manufacturer'] == 'Parenchyma' and origin['RequestOrigin'] == 'DicomProtocol' then
    local order = {Replace = {SeriesInstanceUID = tags['SeriesInstanceUID'] .. '.1'}, Force = true}
    RestApiPost('/instances', RestApiPost('/instances/' .. instanceId .. '/modify', DumpJson(order, true)))
  end
  RestApiPost('/modalities/parenchyma/store', instanceId)
  print('Routed ' .. instanceId)
end
"""


def is_done(node):
    return re.search(r"\bdone\b", node.studies("list"))


def has_results(orthanc, study_uid):
    return {"SR", "SEG"} < {series["Modality"] for series in orthanc.results(study_uid)}


def test_a_pair_gains_its_results_though_the_node_was_down_and_orthanc_was_killed(tmp_path):
    study_uid, orthanc = generate_uid(), PluginOrthanc(tmp_path)
    with orthanc:
        study_id = orthanc.add(tiny.make_pair(study_uid))
    with orthanc:
        assert "connecting" in wait_for(lambda: orthanc.status()["Error"])
        assert orthanc.status()["Owed"] == [study_id]
    with orthanc.node(), orthanc:
        wait_for(lambda: has_results(orthanc, study_uid))
        orthanc.wait_until_sent()
        assert (orthanc.status()["Sent"], orthanc.status()["Error"]) == (1, None)
    assert "SECRET" not in orthanc.log


@pytest.mark.slow
def test_a_node_killed_during_a_transfer_gets_the_rest_after_growing_pauses(tmp_path):
    study_uid = generate_uid()
    images = tiny.make_pair(study_uid, slices=60)
    with PluginOrthanc(tmp_path) as orthanc:
        with orthanc.node() as node:
            orthanc.add(images)
            wait_for(lambda: list(tmp_path.glob("data/images/*/*/*")), pause_seconds=0.005)
            node.stop(signal.SIGKILL)
        wait_for(lambda: orthanc.log.count("is paused") >= 2)
        assert re.findall(r"is paused for (\d+) s", orthanc.log)[:2] == ["1", "2"]
        with orthanc.node():
            orthanc.wait_until_sent()
            wait_for(lambda: orthanc.reports(study_uid))
    stored = [dcmread(path).SOPInstanceUID for path in tmp_path.glob("data/images/*/*/*")]
    assert sorted(stored) == sorted(image.SOPInstanceUID for image in images)


@pytest.mark.slow
def test_nothing_loops_when_orthanc_routes_everything_back_and_gives_results_new_uids(tmp_path):
    study_uid, script = generate_uid(), tmp_path / "route.lua"
    script.write_text(ROUTE_EVERYTHING)
    images = tiny.make_pair(study_uid)
    orthanc = PluginOrthanc(tmp_path, Plugins=[], LuaScripts=[str(script)])
    with orthanc.node(quiet_seconds=2) as node, orthanc:
        orthanc.add(images)
        wait_for(lambda: has_results(orthanc, study_uid) and is_done(node))
        made = {dcmread(path).SOPInstanceUID for path in tmp_path.glob("data/results/**/*.dcm")}
        wait_for(lambda: orthanc.log.count("Routed ") >= len(images) + 2 * len(made))
        in_orthanc = {
            each["MainDicomTags"]["SOPInstanceUID"] for each in orthanc.call("GET", "/instances?expand")
        }
        # The node has acknowledged every copy by now. It kept none, and has nothing left to do.
        assert len(list(tmp_path.glob("data/images/*/*/*"))) == len(images)
        assert is_done(node)
    assert len(made) >= 3
    assert made < in_orthanc
    assert len(in_orthanc) == len(images) + 2 * len(made)
    assert not re.search("^E", orthanc.log, re.MULTILINE)


@pytest.mark.slow
def test_the_phantom_gains_its_response_map_with_no_other_step(tmp_path, phantom_folder):
    paths = sorted(phantom_folder.rglob("*.dcm"))
    study_uid = dcmread(paths[0]).StudyInstanceUID
    with PluginOrthanc(tmp_path) as orthanc, orthanc.node(real=True, quiet_seconds=2, models={"copd": "off"}):
        orthanc.upload(paths)
        wait_for(lambda: has_results(orthanc, study_uid), 300, pause_seconds=0.5)
        (report,) = orthanc.reports(study_uid)
        assert report.SeriesDescription == "Parametric response map SR"
        assert (orthanc.pending_studies(), orthanc.status()["Sent"]) == ([], 1)
