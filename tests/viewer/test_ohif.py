"""A real node's results, read in OHIF through the reverse proxy of the manual."""

import re
from contextlib import ExitStack
from io import BytesIO
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from highdicom.sr import srread
from PIL import Image
from pydicom import dcmread

from analyzers.phantom.files import project_radiograph, radiograph_dataset
from node.config.sections import viewer_link
from tests.chests import dice
from tests.chromium import chromium
from tests.peers import Receiver, Serve, send, system_program, wait_for, write_config
from tests.reports.reading import labels_from_seg
from tests.viewer.ohif import FLAGS, TIMEOUT_SECONDS, Ohif
from tests.viewer.proxy import code_block_from_manual, ohif_tarball, serve_ohif

pytestmark = pytest.mark.slow

USER, TOKEN = "radiologist", "a-token-for-the-viewer"
INSPIRATION, PAGE, OVERLAY, SR, PRM_SEG = 2, 9001, 9002, 9003, 9011
COPD_GRAD_CAM, COPD_SR, CF_ILD_GRAD_CAM, CF_ILD_SR = 9051, 9052, 9053, 9054
COLOURS_RGB = [(58, 178, 108), (245, 208, 64), (232, 68, 62)]  # normal, fSAD, emphysema
SLICES = (55, 83, 100)  # of the phantom, from the lowest
MIN_DICE = 0.94  # mean Dice of the classes


@pytest.fixture(scope="module")
def site(phantom, phantom_folder, tmp_path_factory):
    """A node that has analysed the phantom and its radiograph, and OHIF in front of it."""
    ohif_tarball(), system_program("nginx"), system_program("chromium")  # skip before the analysis
    folder, radiograph = tmp_path_factory.mktemp("site"), radiograph_dataset(project_radiograph(phantom))
    scans, web = sorted(phantom_folder.rglob("*.dcm")), {"port": 0, "tokens": {USER: TOKEN}}
    with ExitStack() as running:
        pacs = running.enter_context(Receiver())
        config_file = write_config(folder, pacs.port, web=web, research_scores=True, quiet_seconds=3)
        node = running.enter_context(Serve(config_file))
        assert set(send(node.port, [radiograph, *scans])) == {0}
        origin = running.enter_context(serve_ohif(node.wait_for_log(r"Web: .*:(\d+)\n")[1], folder))
        counts = [
            int(node.wait_for_log(rf"{analyzer}: done\. .* with (\d+) objects", 600)[1])
            for analyzer in ("cf_ild", "copd_prm")
        ]
        wait_for(lambda: len(pacs.stored) == sum(counts), TIMEOUT_SECONDS)
        ct = dcmread(scans[0]).StudyInstanceUID
        yield SimpleNamespace(origin=origin, sent=pacs.stored, ct=ct, radiograph=radiograph.StudyInstanceUID)


@pytest.fixture(scope="module")
def tab(site):
    with chromium(*FLAGS) as browser:
        yield Ohif(browser, site.origin, {"username": USER, "password": TOKEN})


@pytest.fixture
def ohif(tab):
    """Whatever a test does, OHIF must report no error and contact no other server."""
    yield tab
    errors, tab.errors[:] = list(tab.errors), []
    assert errors == []
    assert {urlsplit(url.removeprefix("blob:"))[:2] for url in tab.requests} == {urlsplit(tab.origin)[:2]}


def open_study(ohif, study_uid):
    """Follow the console's link, unless the study is open."""
    link = urlsplit(viewer_link(re.search('"(.*)"', code_block_from_manual("yaml"))[1], study_uid, ""))
    if link.query not in ohif.page.url:
        ohif.page.goto(f"{ohif.origin}{link.path}?{link.query}")


def sent(site, series_number):
    return [one for one in site.sent if one.SeriesNumber == series_number]


def groups_of(site, series_number):
    file = BytesIO()
    sent(site, series_number)[0].save_as(file)
    content = srread(BytesIO(file.getvalue())).content
    return content.get_volumetric_roi_measurement_groups() or content.get_image_measurement_groups()


def classes_by_colour(rgb):
    """The CT beneath is grey, so it changes a pixel's brightness and not its hue."""
    tints, known = (np.subtract(one, np.mean(one, -1, keepdims=True)) for one in (rgb, COLOURS_RGB))
    strength = np.linalg.norm(tints, axis=-1)
    cosines = tints @ (known.T / np.linalg.norm(known, axis=-1)) / np.maximum(strength, 1)[..., None]
    return np.where((strength > 20) & (cosines.max(-1) > 0.98), cosines.argmax(-1) + 1, 0)


def mean_dice(seen, truth):
    return np.mean(
        [dice(seen == label, truth == label) for label in (1, 2, 3) if (truth == label).sum() > 50]
    )


def correlation(seen, picture):
    return np.corrcoef(np.ravel(seen), np.ravel(picture))[0, 1]


def test_the_proxy_needs_a_token_to_read_and_refuses_uploads(site):
    with httpx.Client(base_url=f"{site.origin}/dicom-web", verify=False, trust_env=False) as http:
        assert http.get("/studies").status_code == 401
        assert http.post("/studies", auth=(USER, TOKEN)).status_code == 403
        found = http.get("/studies", auth=(USER, TOKEN)).json()
    assert {study["00081190"]["Value"][0] for study in found} == {
        f"{site.origin}/dicom-web/studies/{uid}" for uid in (site.ct, site.radiograph)
    }


@pytest.mark.parametrize("number", [PAGE, OVERLAY])
def test_ohif_shows_the_report_page_and_the_overlay(site, ohif, number):
    assert_shows_capture(site, ohif, site.ct, number)


def assert_shows_capture(site, ohif, study_uid, number):
    captures = sent(site, number)
    capture, size = captures[len(captures) // 2], (96, 96)
    picture = np.asarray(Image.fromarray(capture.pixel_array).resize(size, Image.Resampling.BOX))
    open_study(ohif, study_uid)
    ohif.open_series(number)
    ohif.scroll_to(number, int(capture.InstanceNumber))
    wait_for(lambda: correlation(ohif.screen_pixels(size), picture) > 0.95, TIMEOUT_SECONDS)
    seen = ohif.screen_pixels(size)
    assert np.median(np.abs(seen.astype(int) - picture)) < 3
    flipped_or_bgr = (picture[::-1], picture[:, ::-1], picture[..., ::-1])
    assert max(correlation(seen, wrong) for wrong in flipped_or_bgr) < correlation(seen, picture)


def test_ohif_shows_each_regions_name_and_percentages_from_the_sr(site, ohif):
    open_study(ohif, site.ct)
    ohif.open_series(SR)
    groups = groups_of(site, SR)
    for group in (*groups[1:], groups[0]):
        ohif.page.locator("[data-cy=viewport-action-arrows-right]").click()
        lines = ohif.annotation(f"{group.tracking_identifier}: values for the whole region")
        shares = [f"{one.name.meaning}: {one.value:.2f} %" for one in group.get_measurements()[:3]]
        assert lines[1:] == [line.replace(" 0.00 ", "  ") for line in shares]  # OHIF leaves a zero blank


def test_ohif_shows_the_copd_scores_grad_cam_and_sr(site, ohif):
    assert_shows_capture(site, ohif, site.ct, COPD_GRAD_CAM)
    assert_shows_score(site, ohif, site.ct, COPD_SR, "COPD score")


def assert_shows_score(site, ohif, study_uid, number, name):
    open_study(ohif, study_uid)
    ohif.open_series(number)
    _, line = ohif.annotation(f"Research: {name}. The marker does not indicate a lesion")
    printed = re.fullmatch(r"Research score, not for diagnosis: (\S+) \{0:1\}", line)[1]
    assert float(printed) == pytest.approx(groups_of(site, number)[0].get_measurements()[0].value, abs=0.006)


def test_ohif_draws_the_prm_seg_in_its_colours_over_the_phantoms_disease(site, ohif, phantom):
    open_study(ohif, site.ct)
    ohif.open_seg(PRM_SEG)
    size = phantom.prm.shape[:0:-1]

    def on_screen():
        return classes_by_colour(ohif.screen_pixels(size, Image.Resampling.NEAREST))

    for z in SLICES:
        ohif.scroll_to(INSPIRATION, z + 1)
        truth = phantom.prm[z]  # its first column is the patient's right, and its first row the front
        wait_for(lambda truth=truth: mean_dice(on_screen(), truth) > MIN_DICE, TIMEOUT_SECONDS)
        seen = on_screen()
        flipped, shifted = (truth[::-1], truth[:, ::-1]), (np.roll(truth, 1, 0), np.roll(truth, 1, 1))
        of_other_slices = phantom.prm[[z - 1, z + 1, -1 - z]]
        assert max(mean_dice(seen, wrong) for wrong in (*flipped, *shifted, *of_other_slices)) < MIN_DICE
    assert ohif.pane.locator(".left-mid.orientation-marker").inner_text() == "R"
    assert_loaded_every_voxel(ohif.labels(PRM_SEG), *sent(site, PRM_SEG), phantom.inspiration.grid)


def assert_loaded_every_voxel(loaded, seg, grid):
    labels = labels_from_seg(seg, grid)
    assert np.array_equal([loaded[z + 1] for z in range(len(labels))], labels.reshape(len(labels), -1))


def test_ohif_shows_a_radiographs_grad_cam_and_sr(site, ohif):
    assert_shows_capture(site, ohif, site.radiograph, CF_ILD_GRAD_CAM)
    assert_shows_score(
        site, ohif, site.radiograph, CF_ILD_SR, "CF-ILD score (chronic fibrosing interstitial lung disease)"
    )
