import subprocess
import sys
from dataclasses import replace
from datetime import datetime

import pytest
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian

from analyzers.dicom.instances import read_instance
from analyzers.results import Result, Status
from sr_templates.encoding import ascii_signs
from sr_templates.render import render
from sr_templates.types import Policy, Predecessor
from tests.reports.reading import datasets, write_objects
from tests.reports.sample_results import (
    PAGES_ONLY,
    block_chest,
    density_result,
    with_findings,
    with_scores,
    write_scan,
)

REPLACING = Policy(version=2, replaces=Predecessor("2.25.1", "2.25.2", datetime(2026, 3, 4, 9, 30)))


def test_a_result_has_the_expected_series_numbers_descriptions_and_order(result):
    series = [(one.SeriesNumber, one.Modality, one.SeriesDescription) for one in datasets(render(result))]

    assert list(dict.fromkeys(series)) == [
        (9011, "SEG", "Parametric response map SEG"),
        (9012, "SEG", "Lungs SEG"),
        (9013, "SEG", "Lobes SEG"),
        (9003, "SR", "Parametric response map SR"),
        (9001, "OT", "Parametric response map report"),
        (9002, "OT", "Parametric response map overlay"),
    ]


def test_the_fields_of_a_rendered_object_match_its_file(result):
    rendering = render(result)

    assert len({one.name for one in rendering.objects}) == len(rendering.objects)
    for one, dataset in zip(rendering.objects, datasets(rendering), strict=True):
        assert one.series_uid == dataset.SeriesInstanceUID
        assert one.sop_class_uid == dataset.SOPClassUID == dataset.file_meta.MediaStorageSOPClassUID
        assert one.sop_instance_uid == dataset.SOPInstanceUID == dataset.file_meta.MediaStorageSOPInstanceUID
        assert dataset.file_meta.TransferSyntaxUID == ExplicitVRLittleEndian


def test_each_rendering_has_new_random_uids(result):
    first, second = (
        {uid for one in render(result).objects for uid in (one.series_uid, one.sop_instance_uid)}
        for _ in range(2)
    )

    assert first.isdisjoint(second)
    assert all(uid.startswith("2.25.") for uid in first)


def test_the_node_recognises_every_object_as_its_own(result, tmp_path):
    assert all(read_instance(path).is_own_result for path in write_objects(render(result), tmp_path))


def test_every_object_says_that_it_is_a_replacement_and_which_limits_were_lifted(result):
    forced = replace(
        with_findings(result, title="Long " * 20), lifted_limits=("Slices of 6 mm.", "Contrast.")
    )

    for dataset in datasets(render(forced, REPLACING)):
        text = dataset.get("ImageComments") or str(
            [one.TextValue for one in dataset.ContentSequence[0].ContentSequence]
        )
        assert all(part in text for part in ("Slices of 6 mm.", "Contrast.", "Version 2, replaces"))
        assert dataset.SeriesDescription.endswith("(Version 2, replaces 1)")
        assert len(dataset.SeriesDescription) <= 64
        assert dataset.SeriesNumber > 9100


def test_every_object_lists_the_parameters_including_a_scores_objects(result, drawn):
    parameters = ("Emphysema threshold −940 HU", "Seuil de piégeage −850 HU")
    rendering = render(with_scores(with_findings(result, parameters=parameters), "copd"))

    assert {one.kind for one in rendering.objects if one.score} == {"sr", "capture"}
    for dataset in datasets(rendering):
        names = (one for one in dataset.iterall() if one.keyword == "ContentSequence")
        in_sr = [i.TextValue for one in names for i in one if _is_named(i, "Algorithm Parameters")]
        text = dataset.get("ImageComments") or " ".join(in_sr)
        assert all(ascii_signs(parameter) in text for parameter in parameters)
    assert sum(parameters[0] in text for text, _ in drawn) == 2  # the report's page and the score's


def _is_named(item, meaning):
    return any(code.CodeMeaning == meaning for code in item.get("ConceptNameCodeSequence", ()))


def test_without_a_frame_of_reference_in_the_scan_every_seg_and_overlay_shares_one(phantom, tmp_path):
    volume = write_scan(phantom.inspiration, tmp_path)
    for frame in volume.source.frames:
        image = dcmread(frame.path)
        del image.FrameOfReferenceUID
        image.save_as(frame.path)
    rendering = render(density_result(volume, phantom.lungs))

    segs, overlays = datasets(rendering, "seg"), datasets(rendering, "axial")
    (uid,) = {one.FrameOfReferenceUID for one in segs + overlays}
    assert uid.is_valid
    assert (len(segs), len(overlays) > 1) == (2, True)


def test_a_policy_without_dicom_gives_pages_only(result):
    rendering = render(result, PAGES_ONLY)

    assert (len(rendering.objects), len(rendering.pages)) == (0, 1)


def test_a_scan_that_was_not_dicom_gives_pages_only():
    volume, sides, _ = block_chest()
    rendering = render(density_result(volume, sides))

    assert (len(rendering.objects), len(rendering.pages)) == (0, 1)


def test_a_declined_result_cannot_be_rendered():
    with pytest.raises(ValueError, match="declined"):
        render(Result("any", "1", Status.DECLINED, reason="Contrast."))


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("render", {"torch", "scipy", "highdicom"}), ("types", {"numpy", "pydicom", "PIL"})],
)
def test_importing_loads_no_slow_library(module, heavy):
    script = f"import sys, sr_templates.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert heavy.isdisjoint(loaded.split())
