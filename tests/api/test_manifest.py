"""Manifests: how they are read, and what becomes of each row."""

from datetime import date

import pytest
import xlsxwriter
from typer.testing import CliRunner

import parenchyma
from analyzers.results import VoxelMap
from analyzers.volume_files import write_map
from parenchyma import ArgumentError
from parenchyma.arguments import manifest_rows
from parenchyma.cli import app
from parenchyma.manifest import read_manifest
from tests.api.cohorts import rows_in, write_studies
from tests.node import tiny


@pytest.fixture
def manifest(tmp_path):
    def write(text):
        (tmp_path / "cohort.csv").write_bytes(text.encode())
        return tmp_path / "cohort.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "id,date,inspiration,expiration,lobes\n007,2024-03-31,a/in 1.nii,a/ex.nii,\n",
        "\ufeffID;Date;Inspiration;Expiration\r\n;;;\r\n\r\n 007 ;31.03.2024; a\\in 1.nii ;a\\ex.nii\r\n;;;",
        "My cohort\nPatient ID\tStudy date\tinspiration\texpiration\tlobes\n007\t3/31/2024 0:00\t"
        '"./a/in 1.nii"\ta/ex.nii\tNA',
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, tmp_path, text):
    (row,) = read_manifest(manifest(text))
    assert (row.study.patient.id, row.study.date, row.masks) == ("007", "2024-03-31", {})
    assert row.scans == {"inspiration": tmp_path / "a/in 1.nii", "expiration": tmp_path / "a/ex.nii"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A,a.nii", "no header. Make its first line: id,inspiration,expiration"),
        ("inspiration,expiration\na,b", "line 1: the header needs one column id"),
        ("id,patient,path\n1,A,a", "line 1: the header needs one column id"),
        ("MRN,Scan\nA,a.nii", "Its columns are 'MRN', 'Scan'"),
        ("id,inspiration", "has no cases"),
        ("id,inspiration\n,a.nii", "line 2: id is ''"),
        ("id,inspiration\n1.2E+11,a.nii", "line 2: id is a number that a spreadsheet has rounded"),
        ("id,inspiration\nA,a.nii\n\nB,./a.nii", "line 4: './a.nii' is already listed on line 2"),
        ("id,path,expiration\nA,a,b", "line 2: it has both a path and a phase"),
        ("id,date,path\nA,01/02/2024,a", "line 2: the date may be 2024-01-02 or 2024-02-01"),
        ("id,date,path\nA,13/01/2024,a\nB,01/13/2024,b\nC,01/02/2024,c", "line 4: the date may be"),
        ("id,date,path\nA,45382,a", "line 2: the date '45382' is not valid"),
        ("id,date,path\nA,240331,a", "line 2: the date '240331' is not valid"),
    ],
)
def test_a_mistake_in_a_manifest_is_named_before_anything_is_analysed(manifest, tmp_path, text, words):
    with pytest.raises(ArgumentError, match=words):
        parenchyma.analyze(manifest(text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("other", "date"), [("28/11/2023", "2024-03-05"), ("11/28/2023", "2024-05-03")])
def test_another_rows_date_tells_the_order_of_day_and_month(manifest, other, date):
    rows = read_manifest(manifest(f"id,date,path\nA,05/03/2024,a\nB,{other},b"))
    assert [row.study.date for row in rows] == [date, "2023-11-28"]


def test_a_manifest_may_be_a_workbook_whose_dates_are_never_ambiguous(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "cohort.xlsx", {"default_date_format": "dd/mm/yyyy"}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["ID", "Date", "Path"])
        sheet.write_row(1, 0, [4711, date(2024, 3, 5), "a"])
    (row,) = manifest_rows([tmp_path / "cohort.xlsx"], ())
    assert (row.study.patient.id, row.study.date) == ("4711", "2024-03-05")


def test_a_misspelt_column_is_reported(manifest, caplog):
    read_manifest(manifest("id,inspiration,expiraton\nA,a,b"))
    assert "'expiraton' are not used" in caplog.text


def test_an_option_that_a_column_replaces_is_refused(manifest):
    with pytest.raises(ArgumentError, match="inspiration: With a manifest"):
        parenchyma.analyze(manifest("id,path\nA,a"), inspiration=2)


def test_each_row_has_one_outcome_and_a_file_that_was_missing_is_analysed_later(manifest, tmp_path, instant):
    scans = write_studies(tmp_path / "scans", "ABC")
    write_studies(tmp_path / "two", "DE")
    lines = ["X,scans/0000,,2020-05-06", "X,scans/0001,,", "late,late,,", "empty,,,", "two,two,,"]
    path = manifest("\n".join(["id,inspiration,expiration,date", *lines, "mixed,scans/0002,cohort.nii,"]))
    (tmp_path / "cohort.nii").touch()

    run = CliRunner().invoke(app, ["analyze", str(path), "--out", str(tmp_path / "out")])

    rows = rows_in(tmp_path / "out/studies.csv")
    assert (run.exit_code, "Studies: 2 done, 4 unreadable." in run.output) == (0, True)
    visits = [(row["patient_id"], row["study"], row["study_date"]) for row in rows[:2]]
    assert visits == [("X", "1.2.10", "2020-05-06"), ("X", "1.2.11", "2024-01-02")]
    for row, words in zip(rows[2:], ("no file", "no inspiration", "2 studies", "mixes"), strict=True):
        assert words in row["reason"]
    write_studies(scans, "ABCD").joinpath("0003").rename(tmp_path / "late")
    assert parenchyma.analyze(path, out=tmp_path / "out").outcomes == {"done": 3, "unreadable": 3}


@pytest.mark.parametrize("series_in_first", [1, 2])
def test_a_folder_names_its_phase_only_if_it_has_one_series(manifest, tmp_path, instant, series_in_first):
    uids = {}
    for number, name in enumerate(["in"] * series_in_first + ["ex"]):
        (tmp_path / name).mkdir(exist_ok=True)
        (image,) = tiny.make_series("1.2", number, slices=1)
        (tmp_path / name / f"{number}.dcm").write_bytes(tiny.as_bytes(image))
        uids[name] = str(image.SeriesInstanceUID)
    (result,) = parenchyma.analyze(manifest("id,inspiration,expiration\nA,in,ex"))
    named = {"inspiration": uids["in"], "expiration": uids["ex"]} if series_in_first == 1 else {}
    assert result.notes == [repr(named)]


@pytest.mark.slow
def test_nifti_rows_with_the_same_file_names_are_measured_in_their_own_masks(manifest, phantom, tmp_path):
    grid, mask = phantom.inspiration.grid, phantom.lungs.copy()
    mask[:, ::10] = 0
    for name, values in (
        ("A/ct", phantom.inspiration.hu),
        ("B/ct", phantom.inspiration.hu),
        ("B/mask", mask),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_map(VoxelMap(values, grid), tmp_path / f"{name}.nii")

    results = parenchyma.analyze(
        manifest("id,inspiration,inspiration mask\nA,A/ct.nii,\nB,B/ct.nii,B/mask.nii")
    )

    assert [(each.patient_id, each.study) for each in results.done] == [("A", "A/ct.nii"), ("B", "B/ct.nii")]
    litres = [each.measurements["whole_lung"]["inspiratory_volume_l"] for each in results.done]
    true_litres = [(each > 0).sum() * grid.voxel_ml / 1000 for each in (phantom.lungs, mask)]
    assert litres == pytest.approx(true_litres, rel=0.03)
    row = results.studies()[0]
    assert (row["analyzer"], row["reason"], "expir" in row["fallback_reason"]) == ("lung_density", None, True)
