"""The slices that a worker keeps for the viewer: their content, who gets them, and when they go."""

import re
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from pydicom.uid import generate_uid

from node import retention, slices
from node.backup import back_up
from node.ledger import removal
from node.workers.analysis import run_job
from tests.console.harness import text_of
from tests.node import tiny
from tests.node.bench import Bench
from tests.reports import sample_results
from tests.web.harness import WEB


def viewer_of(console, uid):
    (url,) = re.findall(r'href="(/studies/[^"]+/slices/\d+)"', console.page(f"/studies/{uid}"))
    return url


def slice_files(folder):
    return list(folder.rglob("*.slices"))


@pytest.mark.parametrize("shape", [(33, 64, 70), (1, 5, 31)])
def test_every_slice_of_every_plane_is_read_back_with_the_head_first(tmp_path, shape):
    result = sample_results.volumes_result(*sample_results.block_chest()[:2])
    reference, label_map = result.findings.reference, result.findings.label_maps[0]
    labels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    labels[:, :32, 32:64] = 0  # an empty cube takes no room
    scan = replace(reference, hu=np.zeros(shape, np.int16), grid=replace(reference.grid, shape_zyx=shape))
    findings = replace(result.findings, reference=scan, label_maps=(replace(label_map, labels=labels),))
    (path := tmp_path / "file").write_bytes(
        b"".join(slices.encode_slices(replace(result, findings=findings), "standard"))
    )

    for axis, count in enumerate(shape):
        planes = [slices.read_slice(path, 1, axis, position) for position in range(count)]
        assert np.array_equal(np.stack(planes, axis), labels[::-1])


def test_a_slice_is_served_in_the_lung_window_and_only_for_its_own_study(console):
    uid, other = console.study(), console.study()
    url = viewer_of(console, uid)

    axial = np.asarray(Image.open(BytesIO(console.user.get(f"{url}/0/0/0").content)))

    assert axial[[0, 1, -1], 0].tolist() == [59, 76, 236]  # −1000, −900 and 40 HU
    beyond = (f"{url}/2/0/0", f"{url}/0/3/0", f"{url}/0/0/{tiny.SLICES}", f"{url}{'9' * 30}/0/0/0")
    for path in (*beyond, url.replace(uid, other), f"{url.replace(uid, other)}/0/0/0"):
        assert console.user.get(path).status_code == 404, path
    assert console.anonymous_client(Accept="*/*").get(f"{url}/0/0/0").status_code == 401


def test_a_study_whose_patient_is_in_doubt_shows_no_slices(console):
    url = viewer_of(console, uid := console.study())

    console.receive(tiny.make_series(uid, 4, slices=1, PatientID="OTHER", PatientName="Other^Otto"))

    assert re.search("do not use this result.* slices are not shown", text_of(console.page(url)))
    assert console.user.get(f"{url}/0/0/0").status_code == 410


@pytest.mark.slow
def test_the_file_is_backed_up_and_counted_and_goes_with_retention_or_deletion(make_console, tmp_path):
    console = make_console()
    freed, deleted = console.study(), console.study()
    console.deliver()
    data = console.config.data_dir
    console.site.sweep()
    assert back_up(console.site, tmp_path / "backup").lost == frozenset()
    assert len(slice_files(tmp_path / "backup")) == len(slice_files(data)) == 2
    with console.ledger.read() as ledger:
        studies = list(removal.freeable(ledger, console.config.retention, ledger.now))
    assert set(slice_files(data)) <= {data / path for study in studies for path in study.result_paths}
    url = viewer_of(console, freed)
    console.pass_time(hours=2)

    assert retention.purge(console.site, freed)
    retention.delete_study(console.site, deleted, "admin")

    assert [path for path in data.glob("results/**/*") if path.is_file()] == []
    assert back_up(console.site, tmp_path / "later").lost == frozenset()
    for page in (f"/studies/{freed}", url):
        assert "Retention has removed this result’s images" in console.page(page)
    assert console.user.get(f"{url}/0/0/0").status_code == 410


def test_the_file_of_a_job_that_was_never_recorded_is_removed(tmp_path):
    bench = Bench(tmp_path, web=WEB)
    bench.receive(tiny.make_pair(generate_uid()))
    assignment = bench.claim()

    with bench.site.data.tentative(assignment.folder, bench.site.is_recorded):
        run_job(assignment, bench.config, bench.analyzers)
        assert slice_files(tmp_path)

    assert not slice_files(tmp_path)


@pytest.mark.slow
def test_a_node_without_a_console_keeps_no_slices_unless_it_is_a_cluster(make_console):
    console, (alone, clustered) = make_console(), (generate_uid(), generate_uid())

    console.analyse(tiny.make_pair(alone), web=None)
    console.analyse(tiny.make_pair(clustered), web=None, broker="redis://broker.invalid")

    assert "The node kept no slices of this result" in console.page(f"/studies/{alone}")
    assert console.user.get(f"{viewer_of(console, clustered)}/0/0/0").status_code == 200
