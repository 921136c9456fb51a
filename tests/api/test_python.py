"""`parenchyma.analyze` and its results."""

import csv
import gc
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread
from typer.testing import CliRunner

import parenchyma
from analyzers.lung_density import LungDensity
from parenchyma import ArgumentError, NoStudyError
from parenchyma.arguments import InputFiles
from parenchyma.cli import app
from tests.chests import StudyOnDisk, cropped, dice


def as_sitk(values, grid, orientation="RAI"):
    """By default the voxels are stored in another order than ours, on every axis."""
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(grid.spacing_zyx_mm[::-1])
    image.SetOrigin(grid.origin_lps_mm)
    return sitk.DICOMOrient(image, orientation)


def as_nibabel(values, grid):
    affine_lps = np.diag([*grid.spacing_zyx_mm[::-1], 1])
    affine_lps[:3, 3] = grid.origin_lps_mm
    return nibabel.Nifti1Image(values.T, np.diag([-1, -1, 1, 1]) @ affine_lps)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def entries_in(folder):
    entries = json.loads((folder / "result.json").read_text())["results"]
    return [entry | {"seconds": None} for entry in entries]


def assert_same_figures(result, expected):
    assert result.status == "done"
    for region in ("right_lung", "left_lung"):
        assert result.measurements[region] == pytest.approx(expected.measurements[region], abs=0.02)


@pytest.fixture(scope="module")
def single(phantom_folder):
    return parenchyma.analyze(phantom_folder / "inspiration")


def test_results_have_the_fields_of_result_json(single, tmp_path):
    single.save(tmp_path)
    assert [(each.analyzer, each.status) for each in single] == [
        ("copd_prm", "declined"),
        ("lung_density", "done"),
    ]
    assert single.done == single[1:] == [single[-1]]
    assert (len(single), single.outcomes, single.not_analysed) == (2, {"done": 1}, [])
    for result, entry in zip(
        single, json.loads((tmp_path / "result.json").read_text())["results"], strict=True
    ):
        fields = {key: value for key, value in entry.items() if key not in ("objects", "pages", "maps")}
        assert {key: getattr(result, key) for key in fields} == fields


def test_save_writes_what_the_command_writes_and_the_command_resumes_from_it(
    single, phantom_folder, tmp_path
):
    def command(out):
        return CliRunner().invoke(app, ["analyze", str(phantom_folder / "inspiration"), "--out", str(out)])

    saved, written = tmp_path / "saved", tmp_path / "written"
    single.save(str(saved))
    assert command(written).exit_code == 0
    assert files_in(saved) == files_in(written)
    assert entries_in(saved) == entries_in(written)
    assert (saved / "results.csv").read_bytes() == (written / "results.csv").read_bytes()
    assert "Kept from an earlier run: 1 of 1" in command(saved).output


def test_the_table_has_the_rows_of_results_csv(single, tmp_path):
    single.save(tmp_path)
    with (tmp_path / "results.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [{k: "" if v is None else str(v) for k, v in row.items()} for row in single.table()] == rows
    assert single.table()[0]["perc15_hu"] == single[1].measurements["whole_lung"]["perc15_hu"]


def test_masks_pages_and_objects_need_no_option(single, phantom):
    declined, done = single
    truth = as_sitk(phantom.lungs, phantom.inspiration.grid)
    lungs = sitk.GetArrayFromImage(
        sitk.Resample(done.maps["lungs"], truth, interpolator=sitk.sitkNearestNeighbor)
    )
    assert dice(np.isin(lungs, (4, 5, 6)), sitk.GetArrayFromImage(truth) == 2) > 0.95
    assert set(done.maps) == {"density", "lungs", "lobes"}
    assert {page.mode for page in done.pages} == {"RGB"}
    assert {"SR", "SEG"} < {dcmread(path).Modality for path in done.objects}
    assert (dict(declined.maps), declined.pages, declined.objects) == ({}, [], [])
    with pytest.raises(KeyError, match="maps=True"):
        done.maps["jacobian"]


def test_results_print_their_summaries_and_show_a_page_in_a_notebook(single):
    summary = single[1].summary
    assert repr(single).startswith(f"Studies: 1 done.\nPatient PHANTOM-001, lung_density: done\n  {summary}")
    assert single[0].reason in repr(single[0])
    assert "lung_density" in single._repr_html_()
    assert "data:image/png;base64,iVBOR" in single[1]._repr_html_()


def test_text_from_a_scan_is_escaped_in_html(phantom, tmp_path, capsys):
    study = StudyOnDisk(tmp_path)
    study.add(cropped(phantom.inspiration, z=slice(10)), PatientID="<b>&")
    results = parenchyma.analyze(tmp_path)
    assert [each["patient_id"] for each in results.not_analysed] == ["<b>&"]
    assert "&lt;b&gt;&amp;" in results._repr_html_()
    assert "<b>" not in results._repr_html_()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["zip", "files", "nifti", "SimpleITK", "nibabel"])
def test_every_kind_of_input_gives_the_folders_figures(single, phantom, phantom_folder, tmp_path, kind):
    folder, hu, grid = phantom_folder / "inspiration", phantom.inspiration.hu, phantom.inspiration.grid
    scans = {
        "zip": lambda: shutil.make_archive(tmp_path / "scan", "zip", folder),
        "files": folder.iterdir,
        "nifti": lambda: sitk.WriteImage(as_sitk(hu, grid), tmp_path / "ct.nii") or tmp_path / "ct.nii",
        "SimpleITK": lambda: as_sitk(hu, grid),
        "nibabel": lambda: [as_nibabel(hu, grid)],
    }[kind]()
    result = parenchyma.analyze(scans, dicom=False)[-1]
    assert_same_figures(result, single[1])
    assert result.maps["lungs"].GetOrigin() == pytest.approx(grid.origin_lps_mm, abs=1e-3)


def test_a_mask_in_memory_is_measured(phantom, phantom_folder):
    mask = phantom.lungs.copy()
    mask[:, ::10] = 0
    image = as_nibabel(mask, phantom.inspiration.grid)
    result = parenchyma.analyze(phantom_folder, inspiration=2, inspiration_mask=image, dicom=False)[-1]
    expected_l = (mask == 1).sum() * phantom.inspiration.grid.voxel_ml / 1000
    assert result.measurements["right_lung"]["inspiratory_volume_l"] == pytest.approx(expected_l, rel=1e-3)


@pytest.mark.slow
def test_a_pair_in_memory_gives_the_dicom_result_and_a_true_displacement(phantom, phantom_result):
    inspiration = as_sitk(phantom.inspiration.hu, phantom.inspiration.grid)
    expiration = as_nibabel(phantom.expiration.hu, phantom.expiration.grid)
    (result,) = parenchyma.analyze(inspiration=inspiration, expiration=expiration, maps=True)
    assert_same_figures(result, phantom_result)
    transform = sitk.DisplacementFieldTransform(
        sitk.Cast(result.maps["displacement"], sitk.sitkVectorFloat64)
    )
    errors_mm = [
        np.linalg.norm(transform.TransformPoint(row[:3].tolist()) - row[3:]) for row in phantom.landmarks
    ]
    assert np.mean(errors_mm) < 0.7


def test_results_refuse_files_that_a_later_run_replaced(phantom_folder, tmp_path):
    scans = phantom_folder / "inspiration"
    first = parenchyma.analyze(scans, out=tmp_path, dicom=False)
    first.save(tmp_path)
    assert first[1].pages
    second = parenchyma.analyze(scans, out=tmp_path, dicom=False, emphysema_hu=np.float64(-930))
    assert "laa930_pct" in second[1].measurements["whole_lung"]
    for use in (lambda: first[1].pages, lambda: first.save(tmp_path / "copy")):
        with pytest.raises(FileNotFoundError, match="replaced by a later run"):
            use()


def test_temporary_files_last_as_long_as_any_result(phantom, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    maps = parenchyma.analyze(as_sitk(phantom.inspiration.hu, phantom.inspiration.grid))[1].maps
    gc.collect()
    assert maps["lungs"].GetSize() == phantom.inspiration.hu.shape[::-1]
    del maps
    gc.collect()
    assert list(tmp_path.glob("parenchyma-*")) == []


@pytest.mark.slow
def test_no_voxels_are_kept_from_one_study_to_the_next(single, phantom, tmp_path, monkeypatch):
    for name in "ABCD":
        StudyOnDisk(tmp_path / name).add(phantom.inspiration, PatientID=name)
    in_use_bytes, run = [], LungDensity.run

    def measured_run(self, case):
        in_use_bytes.append(tracemalloc.get_traced_memory()[0])
        return run(self, case)

    monkeypatch.setattr(LungDensity, "run", measured_run)
    tracemalloc.start()
    try:
        assert parenchyma.analyze(tmp_path, dicom=False).outcomes == {"done": 4}
    finally:
        tracemalloc.stop()
    assert in_use_bytes[-1] - in_use_bytes[0] < phantom.inspiration.hu.nbytes / 2


def image(*size, pixel=sitk.sitkInt16):
    made = sitk.Image(size, pixel)
    made.SetSpacing([2] * len(size))
    return made


IMAGE = image(4, 4, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"scans": "absent"}, FileNotFoundError, "scans: .*absent"),
        ({"scans": [".", Path("absent.zip")]}, FileNotFoundError, r"scans\[1\]: .*absent.zip"),
        ({"inspiration": "absent.nii"}, FileNotFoundError, "inspiration: .*absent.nii"),
        ({"lobes": "absent.nii"}, FileNotFoundError, "lobes: .*absent.nii"),
        ({"config": "absent.yaml"}, FileNotFoundError, "config: .*absent.yaml"),
        ({"scans": None}, ArgumentError, "scans: Give the files"),
        ({"scans": []}, ArgumentError, "scans: Give the files"),
        ({"scans": ""}, ArgumentError, "scans: The path is empty"),
        (
            {"scans": "."},
            NoStudyError,
            "scans: No DICOM study was found in .*give the path of the file itself",
        ),
        ({"scans": 3}, TypeError, "scans: Expected a path.*but got int"),
        ({"scans": np.zeros((4, 4, 4))}, TypeError, "scans: .*but got ndarray"),
        ({"scans": [None]}, TypeError, r"scans\[0\]: .*but got NoneType"),
        ({"scans": image(4, 4)}, ArgumentError, "scans: .*4 × 4. Give a 3D image"),
        ({"scans": image(4, 4, 4, 2)}, ArgumentError, "scans: .*Give a 3D image"),
        ({"scans": image(4, 4, 4, pixel=sitk.sitkVectorUInt8)}, ArgumentError, "scans: .*scalar"),
        ({"scans": sitk.Image(4, 4, 4, sitk.sitkInt16)}, ArgumentError, "scans: .*default geometry"),
        (
            {"scans": nibabel.Nifti1Image(np.zeros((4, 4, 4)), np.eye(4))},
            ArgumentError,
            "scans: .*default geometry",
        ),
        ({"scans": nibabel.Nifti1Image(np.zeros((4, 4, 4, 2)), None)}, ArgumentError, "scans: .*3D image"),
        ({"scans": nibabel.AnalyzeImage(np.zeros((4, 4, 4)), np.eye(4))}, TypeError, "scans: .*AnalyzeImage"),
        ({"scans": [image(4, 4, 4) for _ in range(3)]}, ArgumentError, "scans: Give one or two"),
        ({"scans": [".", "ct.nii"]}, ArgumentError, "scans: Give one or two"),
        ({"inspiration": IMAGE}, ArgumentError, "scans and inspiration: .*no DICOM"),
        ({"scans": None, "inspiration": "Thorax"}, ArgumentError, "scans: .*inspiration can only name"),
        ({"inspiration": Path()}, ArgumentError, "inspiration: .*Pass DICOM as scans"),
        ({"inspiration": 2.5}, TypeError, "inspiration: .*float"),
        ({"scans": None, "expiration": IMAGE}, ArgumentError, "expiration: Give the inspiration too"),
        (
            {"scans": None, "inspiration": IMAGE, "expiration": IMAGE},
            ArgumentError,
            "expiration: .*different",
        ),
        ({"inspiration_mask": "."}, ArgumentError, "inspiration_mask: . is not a file"),
        ({"expiration_mask": image(4, 4)}, ArgumentError, "expiration_mask: .*3D"),
        ({"emphysema_hu": "-950"}, TypeError, "emphysema_hu: .*str"),
        ({"emphysema_hu": 950}, ArgumentError, "emphysema_hu: .*from -1000 to -880"),
        ({"trapping_hu": -856.5}, ArgumentError, "trapping_hu: .*whole number"),
        ({"emphysema_hu": -890, "trapping_hu": -900}, ArgumentError, "emphysema_hu and trapping_hu: .*below"),
        ({"force": "no"}, TypeError, "force: Expected True or False"),
        ({"device": "gpu"}, ArgumentError, "device: 'gpu' is not one of auto, cpu, cuda"),
        ({"device": 0}, TypeError, "device: "),
        ({"out": "ct.nii"}, ArgumentError, "out: ct.nii is a file"),
        ({"emphysema": -950}, TypeError, "'emphysema'"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, monkeypatch, arguments, error, words):
    monkeypatch.chdir(tmp_path)
    Path("ct.nii").write_text("not an image")
    with pytest.raises(error, match=words) as raised:
        parenchyma.analyze(**{"scans": "."} | arguments)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_mask_is_refused_for_several_studies(phantom, tmp_path):
    for name in "AB":
        StudyOnDisk(tmp_path / name).add(cropped(phantom.inspiration, z=slice(3)), PatientID=name)
    with pytest.raises(ArgumentError, match="lobes: A mask fits one study, but 2 were found"):
        parenchyma.analyze(tmp_path, lobes=IMAGE)


def test_names_are_imported_only_when_used():
    script = """
import gc, sys, parenchyma
assert not {"numpy", "analyzers", "node"} & set(sys.modules)
need_torch = {"prepare", "require_chest_scans", "choose_inspiration", "divide_into_thirds"}
for name in set(parenchyma.__all__) - need_torch:
    getattr(parenchyma, name)
assert not {"torch", "scipy", "SimpleITK", "nibabel", "sqlalchemy", "prometheus_client"} & set(sys.modules)
assert not gc.callbacks  # only the command tunes its process
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_type_checkers_see_the_names_that_python_gives():
    source, typed = Path(parenchyma.__file__).read_text("utf-8"), {}
    exec(source.replace("from typing import TYPE_CHECKING", "TYPE_CHECKING = True"), typed)
    assert {name for name in typed if name[0] != "_"} - {"TYPE_CHECKING", "import_module"} == {
        *parenchyma.__all__
    }
    assert all(getattr(parenchyma, name) is typed[name] for name in parenchyma.__all__)
    assert not hasattr(parenchyma, "analyse")


@pytest.mark.parametrize("kept", [0.5, pytest.param(0.72, marks=pytest.mark.slow)])
def test_a_truncated_file_that_itk_filled_with_zeros_gives_no_figures(phantom, tmp_path, kept):
    sitk.WriteImage(
        as_sitk(phantom.inspiration.hu, phantom.inspiration.grid, "LPS"), path := tmp_path / "a.nii"
    )
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    results = parenchyma.analyze(sitk.ReadImage(path))
    assert (list(results.done), "the lungs are cut" in results[-1].reason.lower()) == ([], True)


@pytest.mark.parametrize(("codes", "words"), [((0, 0), "no orientation"), ((1, 1), "disagree on left")])
def test_an_orientation_that_itk_guessed_is_refused(tmp_path, codes, words):
    image = nibabel.Nifti1Image(np.zeros((4, 4, 4), np.int16), None)
    image.set_qform(np.diag([2, 2, 2, 1]), codes[0])
    image.set_sform(np.diag([-2, 2, 2, 1]), codes[1])
    image.to_filename(path := tmp_path / "a.nii")
    with pytest.raises(ArgumentError, match=f"scans: .*{words}"):
        parenchyma.analyze(sitk.ReadImage(path))


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "RAI", "PIL"])
def test_an_image_that_itk_read_from_a_sound_nifti_file_is_accepted(phantom, tmp_path, orientation):
    corner = phantom.inspiration.hu[:4, :5, :6]
    sitk.WriteImage(as_sitk(corner, phantom.inspiration.grid, orientation), path := tmp_path / "a.nii")
    (written,) = InputFiles(tmp_path).scans(image := sitk.ReadImage(path))
    assert sitk.ReadImage(written).GetDirection() == pytest.approx(image.GetDirection())
    assert image.HasMetaDataKey("qform_code")


def test_a_folder_under_a_file_and_a_config_that_is_a_folder_are_named(tmp_path):
    (tmp_path / "file").touch()
    for argument, path in (("out", tmp_path / "file" / "results"), ("config", tmp_path)):
        with pytest.raises(ArgumentError, match=f"{argument}: "):
            parenchyma.analyze(tmp_path, **{argument: path})
