"""The `analyze` command."""

import csv
import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image
from pydicom import dcmread
from scipy import ndimage
from typer.testing import CliRunner

from analyzers.lung_density import LungDensity
from analyzers.protocol import Options
from analyzers.results import VoxelMap
from analyzers.thresholds import Thresholds
from analyzers.volume_files import write_map
from parenchyma.cli import app
from tests.chests import StudyOnDisk, cropped, dice, lobes_of


@dataclass
class Run:
    exit_code: int
    output: str
    out: object

    @property
    def results(self):
        return json.loads((self.out / "result.json").read_text())["results"]

    @property
    def rows(self):
        with (self.out / "results.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def analyze(tmp_path):
    def run(*arguments):
        done = CliRunner().invoke(
            app, ["analyze", *map(str, arguments), "--out", tmp_path / "out"], catch_exceptions=False
        )
        return Run(done.exit_code, " ".join(done.output.replace("│", " ").split()), tmp_path / "out")

    return run


@pytest.fixture
def pair(phantom_folder, tmp_path):
    return shutil.copytree(phantom_folder, tmp_path / "pair")


def write_nifti(values, grid, path):
    write_map(VoxelMap(values, grid), path)
    return path


def test_a_scan_gives_figures_objects_and_pages(analyze, phantom, phantom_folder):
    run = analyze(phantom_folder / "inspiration")
    declined, done = run.results
    assert (run.exit_code, declined["status"], done["status"]) == (0, "declined", "done")
    assert "declined" not in run.output + " ".join(row["status"] for row in run.rows)
    assert done["summary"] in run.output
    assert done["patient_id"] == "PHANTOM-001"
    assert {"read", "segment", "register", "total"} <= done["seconds"].keys()
    assert {"SR", "SEG"} < {dcmread(run.out / path).Modality for path in done["objects"]}
    assert Image.open(run.out / done["pages"][0]).mode == "RGB"
    (row,) = [row for row in run.rows if row["region"] == "left_lung"]
    assert {key: float(row[key]) for key in done["measurements"]["left_lung"]} == done["measurements"][
        "left_lung"
    ]
    (row,) = [row for row in run.rows if row["region"] == "left_upper_lobe"]
    assert (
        float(row["laa950_difference_pct"])
        == done["measurements"]["left_upper_lobe"]["laa950_difference_pct"]
    )
    assert float(row["left_oblique_support"]) == done["quality"]["left_oblique_support"]


def test_an_empty_folder_exits_3_with_no_study(analyze, tmp_path):
    (tmp_path / "empty").mkdir()
    run = analyze(tmp_path / "empty")
    assert (run.exit_code, run.results, run.output) == (3, [], "No DICOM study was found.")


def test_a_gap_in_the_lungs_gives_a_reason_and_no_figures(analyze, pair):
    (pair / "inspiration" / "0070.dcm").unlink()
    run = analyze(pair)
    assert run.exit_code == 3
    assert all("gap in the lungs" in result["reason"] for result in run.results)


@pytest.mark.parametrize("kept_bytes", [300, 20_000])
def test_a_truncated_file_is_named_and_there_is_no_response_map(analyze, pair, kept_bytes):
    path = pair / "inspiration" / "0001.dcm"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    run = analyze(pair)
    assert run.exit_code == 3
    assert "0001.dcm" in run.results[0]["reason"]


def test_a_pair_from_two_patients_is_declined(analyze, phantom, tmp_path):
    study = StudyOnDisk(tmp_path / "scans")
    study.add(phantom.inspiration)
    study.add(phantom.expiration, PatientID="OTHER")
    run = analyze(study.folder, "--force")
    assert run.exit_code == 3
    assert all("disagree on the patient" in result["reason"] for result in run.results)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Give the files"),
        (["nowhere"], "does not exist"),
        ([".", "--expiration", "3"], "--expiration: Give the inspiration too"),
        (["--inspiration", "nowhere.nii"], "no file nowhere.nii"),
        ([".", "--config", "nowhere.yaml"], "nowhere.yaml"),
        pytest.param(
            [".", "--device", "cuda"],
            "no CUDA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU."),
        ),
    ],
)
def test_bad_usage_exits_2(analyze, arguments, words):
    run = analyze(*arguments)
    assert (run.exit_code, words in run.output) == (2, True), run.output


def test_a_patient_id_is_never_read_as_markup_a_formula_or_a_path(analyze, phantom, tmp_path):
    hostile = '=HYPERLINK("x")[red]../..'
    StudyOnDisk(tmp_path / "scans").add(cropped(phantom.inspiration, z=slice(10)), PatientID=hostile)
    run = analyze(tmp_path / "scans")
    assert hostile in run.output
    assert [(row["patient_id"], row["status"]) for row in run.rows] == [(f"'{hostile}", "not analysed")]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "scans"]


@pytest.mark.slow
def test_a_cohort_continues_after_a_failure_saves_each_study_and_resumes(
    analyze, phantom, tmp_path, monkeypatch
):
    for name in "ABC":
        StudyOnDisk(tmp_path / "scans" / name).add(phantom.inspiration, PatientID=name)
    seen, faults, real = [], {"A": ZeroDivisionError, "C": KeyboardInterrupt}, LungDensity.run

    def faulty(self, case):
        seen.append(case.study.patient.id)
        if fault := faults.pop(case.study.patient.id, None):
            raise fault
        return real(self, case)

    def outcomes(run):
        return {row["patient_id"]: row["status"] for row in run.rows if row["analyzer"] == "lung_density"}

    monkeypatch.setattr(LungDensity, "run", faulty)
    assert outcomes(analyze(tmp_path / "scans", "--no-dicom")) == {"A": "failed", "B": "done"}
    resumed = analyze(tmp_path / "scans", "--no-dicom")
    assert (resumed.exit_code, outcomes(resumed), "".join(seen)) == (0, dict.fromkeys("ABC", "done"), "ABCAC")
    assert not list(resumed.out.rglob("*.dcm"))

    (tmp_path / "scans" / "B" / "1" / "0070.dcm").unlink()
    faults["B"] = ZeroDivisionError
    changed = analyze(tmp_path / "scans", "--no-dicom")
    assert (changed.exit_code, "".join(seen), len(list(changed.out.rglob("*.png")))) == (1, "ABCACB", 2)


def test_a_series_is_named_by_number_or_description(analyze, phantom_folder):
    done = analyze(phantom_folder, "--inspiration", "CHEST inspiration", "--no-dicom").results[1]
    assert done["status"] == "done"
    assert list(done["passed_over"].values()) == ["Other series were asked for."]
    assert (
        'This study has: series 2 "Chest inspiration"' in analyze(phantom_folder, "--inspiration", "9").output
    )


def test_a_supplied_mask_is_measured_and_a_wrong_one_declined(analyze, phantom, phantom_folder, tmp_path):
    mask, grid = ndimage.binary_erosion(phantom.lungs), phantom.inspiration.grid
    path = write_nifti(mask.view("uint8"), grid, tmp_path / "mask.nii")
    run = analyze(phantom_folder / "inspiration", "--inspiration-mask", path, "--no-dicom")
    right_l = (mask & (phantom.lungs == 1)).sum() * 1e-5
    assert run.results[1]["measurements"]["right_lung"]["inspiratory_volume_l"] == pytest.approx(
        right_l, rel=1e-3
    )
    write_nifti(phantom.expiratory_lungs, phantom.expiration.grid, path)
    assert (
        "does not lie on the lungs"
        in analyze(phantom_folder / "inspiration", "--inspiration-mask", path).output
    )


def test_a_text_file_named_as_nifti_is_declined(analyze, tmp_path):
    (tmp_path / "scan.nii.gz").write_text("no scan")
    run = analyze(tmp_path / "scan.nii.gz")
    assert (run.exit_code, "cannot be read as NIfTI" in run.output) == (3, True)


@pytest.mark.slow
def test_nifti_files_give_the_dicom_result_and_maps_that_overlay_them(
    analyze, phantom, phantom_result, tmp_path
):
    paths = []
    for name, volume in (("b", phantom.expiration), ("a", phantom.inspiration)):
        paths.append(write_nifti(volume.hu, volume.grid, tmp_path / f"{name}.nii.gz"))
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(paths[-1], sitk.sitkFloat32), "RAI"), paths[-1])
    lobes = write_nifti(lobes_of(phantom.lungs), phantom.inspiration.grid, tmp_path / "lobes.nii")

    run = analyze(*paths, "--maps", "--lobes", lobes)

    (result,) = run.results
    figures = result["measurements"]
    assert figures["left_lung"] == pytest.approx(phantom_result.measurements["left_lung"], abs=0.02)
    by_lobe_l = sum(values["expiratory_volume_l"] for region, values in figures.items() if "lobe" in region)
    assert by_lobe_l == pytest.approx(figures["whole_lung"]["expiratory_volume_l"], abs=1e-3)
    assert (result["objects"], bool(result["pages"])) == ([], True)
    truth = sitk.ReadImage(write_nifti(phantom.lungs, phantom.inspiration.grid, tmp_path / "truth.nii"))
    for key in ("prm", "lungs", "lobes", "jacobian", "adi", "sri", "air_volume_change"):
        overlay = sitk.Resample(
            sitk.ReadImage(run.out / result["maps"][key]), truth, interpolator=sitk.sitkNearestNeighbor
        )
        assert dice(sitk.GetArrayFromImage(overlay) != 0, phantom.lungs > 0) > 0.95, key
    transform = sitk.DisplacementFieldTransform(
        sitk.ReadImage(run.out / result["maps"]["displacement"], sitk.sitkVectorFloat64)
    )
    errors_mm = [
        np.linalg.norm(transform.TransformPoint(row[:3].tolist()) - row[3:]) for row in phantom.landmarks
    ]
    assert np.mean(errors_mm) < 0.7


def test_a_nodes_config_is_read_for_its_models_without_its_secrets(analyze, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    secrets = """
        ledger: "${UNSET_LEDGER}"
        web: {tokens: {admin: "${file:admin.token}"}, tls: {certificate: node.pem}}
        peers: {pacs: {url: "https://pacs.example.org", token: "${UNSET_TOKEN}"}}
        send_to: [pacs]
        """
    (config := tmp_path / "node.yaml").write_text(secrets + "models: {copd: off}")
    assert analyze(empty, "--config", config).exit_code == 3
    config.write_text(secrets + "models: {copd: nowhere}")
    run = analyze(empty, "--config", config)
    assert (run.exit_code, "models.copd" in run.output) == (2, True), run.output


@pytest.fixture
def thresholds_used(tmp_path, monkeypatch):
    """Return the command's outcome, and the thresholds that it would have analysed with."""
    used = []
    monkeypatch.setattr(
        "parenchyma.api.Options", lambda **given: used.append(given["thresholds"]) or Options(**given)
    )
    (config := tmp_path / "node.yaml").write_text("emphysema_hu: -960\ntrapping_hu: -900\n")

    def run(flags):
        arguments = [str(config) if each == "FILE" else each for each in flags.split()]
        return CliRunner().invoke(app, ["analyze", str(tmp_path), "--out", str(tmp_path), *arguments]), used

    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (-950, -856)),
        ("--emphysema-hu -910 --trapping-hu -850", (-910, -850)),
        ("--config FILE", (-960, -900)),
        ("--config FILE --emphysema-hu -950", (-950, -900)),
    ],
)
def test_a_threshold_flag_overrides_the_config(thresholds_used, flags, expected):
    assert thresholds_used(flags)[1] == [Thresholds(*expected)]


@pytest.mark.parametrize(
    "flags", ["--emphysema-hu 950", "--trapping-hu 0", "--config FILE --emphysema-hu -890"]
)
def test_an_impossible_threshold_is_bad_usage(thresholds_used, flags):
    outcome, used = thresholds_used(flags)
    assert (outcome.exit_code, "threshold" in outcome.output, used) == (2, True, [])
