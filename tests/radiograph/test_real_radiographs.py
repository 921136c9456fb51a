"""Public radiographs that the frontal check was not trained on, scored with the starter model."""

import csv
from collections import Counter

import numpy as np
import pydicom
import pytest
from PIL import Image

from analyzers.cf_ild import CfIld
from analyzers.dicom.studies import find_studies
from analyzers.pipeline import analyze
from analyzers.radiograph.frontal_check import classify_image
from analyzers.radiograph.lung_fields import why_no_fields
from analyzers.results import Status
from benchmarks.lung_fields import dice
from tests.radiograph.films import film_with_values, write
from tools import lung_fields
from tools.frontal_check.__main__ import train
from tools.frontal_check.training_data import draw_batch, make_example_sources, read_chests, read_grey

pytestmark = pytest.mark.real_scans


def scores_of(path, options=None):
    [study] = find_studies([path])
    results = analyze(study, options, analyzers=[CfIld()]).results
    assert all(result.status is not Status.FAILED for result in results)
    return [score.value for result in results for score in result.scores]


def test_the_four_chests_are_scored_and_the_other_three_files_are_not(shared):
    counts = {path.name: len(scores_of(path)) for path in (shared / "data/cxr/dicom").iterdir()}
    assert counts == {name: int(name.startswith("chest")) for name in counts}
    assert sorted(counts.values()) == [0, 0, 0, 1, 1, 1, 1]


def test_with_all_tags_claiming_a_pa_chest_only_frontals_are_scored(shared, tmp_path, options):
    with (shared / "data/cxr/views/labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    scored = Counter()
    for row in rows:
        [path] = write(
            tmp_path,
            film_with_values(np.asarray(Image.open(shared / "data/cxr/views" / row["path"]).convert("L"))),
        )
        scored["frontal" in row["shows"]] += len(scores_of(path, options))
    assert Counter("frontal" in row["shows"] for row in rows) == {True: 56, False: 33}
    assert scored[True] >= 53
    assert scored[False] == 0


def test_one_image_as_monochrome1_and_monochrome2_scores_the_same(shared, tmp_path):
    original = shared / "data/cxr/dicom/chest-fuji.dcm"
    image = pydicom.dcmread(original)
    image.PixelData = (1023 - image.pixel_array).tobytes()
    image.PhotometricInterpretation, image.WindowCenter = "MONOCHROME2", 1024 - image.WindowCenter
    [as_saved], [reversed_] = scores_of(original), scores_of(*write(tmp_path, image))
    assert reversed_ == pytest.approx(as_saved, abs=0.01)


def test_the_frontal_check_finds_the_rotation_and_polarity_of_unseen_chests(shared):
    right = passed = 0
    chests = read_chests(shared / "data", set_aside=True)[:320]
    for index, chest in enumerate(chests):
        turns, is_negative = index % 4, index % 8 > 3
        found = classify_image(np.ascontiguousarray(np.rot90(1 - chest if is_negative else chest, -turns)))
        right += found.is_frontal and (found.quarter_turns, found.is_negative) == (turns, is_negative)
        passed += bool(index % 8) and found.is_frontal and not (found.quarter_turns or found.is_negative)
    assert right >= 0.95 * len(chests)
    assert passed == 0


def test_the_frontal_checks_training_script_learns(shared):
    sources = make_example_sources(shared / "data", np.random.default_rng(0))
    pictures, labels = draw_batch(sources)
    assert (train(sources, 60).eval()(pictures).argmax(1) == labels).float().mean() > 0.55


def test_the_lung_fields_of_unseen_adults_match_their_drawn_masks(shared):
    adults = lung_fields.read_masked(shared / "data", "test")
    assert len(adults) == 18
    assert np.mean([dice(*each) for each in adults]) >= 0.92


def test_frontal_chests_with_pneumonia_have_lung_fields(shared):
    folder = shared / "data/cxr/views"
    with (folder / "labels.csv").open() as file:
        paths = [folder / row["path"] for row in csv.DictReader(file) if row["shows"] == "frontal_chest"]
    assert [why_no_fields(read_grey(path)) for path in paths] == 56 * [None]


def test_the_lung_fields_training_script_writes_weights_that_it_can_read(shared, tmp_path, monkeypatch):
    chests = [picture for picture, _ in lung_fields.read_masked(shared / "data", "adults")]
    monkeypatch.setattr(lung_fields, "read_chests", lambda *_, **__: chests)
    lung_fields.main(shared / "data", 2, lung_fields.WEIGHTS, out := tmp_path / "weights")
    shipped, trained = (
        lung_fields.LungFieldNetwork().load(each, "cpu") for each in (lung_fields.WEIGHTS, out)
    )
    assert 0 < (shipped.narrow[0].weight - trained.narrow[0].weight).abs().max() < 0.01
