from dataclasses import replace
from datetime import date
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
import xlsxwriter

from parenchyma.training.labels import LabelledCase, LabelsError, read_labels, write_cases

CLEAN = "path,patient,label,scanner\nscans/a.png,P1,1,GE\nscans/b é.png,P1,0,\nscans/c,7,0,Canon\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "cohort"
    (folder / "scans/c").mkdir(parents=True)
    for name in ("a.png", "b é.png", "c/1.dcm"):
        (folder / "scans" / name).touch()
    (folder / "link.png").symlink_to("scans/a.png")

    def read(text, encoding="utf-8", **titles):
        (folder / "labels.csv").write_bytes(text.encode(encoding))
        return read_labels("cohort/labels.csv", titles)

    return read


def test_paths_are_relative_to_the_file_and_extra_columns_are_kept(read, tmp_path):
    scans = tmp_path / "cohort/scans"
    assert read(CLEAN) == [
        LabelledCase(2, (scans / "a.png",), "P1", True, {"scanner": "GE"}),
        LabelledCase(3, (scans / "b é.png",), "P1", False, {"scanner": ""}),
        LabelledCase(4, (scans / "c",), "7", False, {"scanner": "Canon"}),
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Our cohort, 2026\n\n" + CLEAN,
        CLEAN.replace("\n", ",,\n,,,,,\n\n"),
        CLEAN.replace("path,patient,label,scanner", "Path,Patient ID,LABEL,Scanner"),
        CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",FALSE,"),
        CLEAN.replace(",1,", ",yes,").replace(",0,", ",No,"),
        CLEAN.replace(",1,", ",1.0,").replace(",0,", ',"0,0",'),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("é", "e\u0301").replace("7,0", "\uff17\xa0,\uff10"),
        CLEAN.replace("P1,0,", "p1,0"),
        CLEAN.replace("scans/c", "path,patient,label,scanner\nscans/c"),
    ],
)
def test_separators_line_endings_and_spellings_do_not_change_the_cases(read, text):
    assert [replace(row, line=0) for row in read(text)] == [replace(row, line=0) for row in read(CLEAN)]


def test_a_number_is_one_patient_with_or_without_its_zeros(read):
    assert {row.patient for row in read(CLEAN.replace("P1,1", "007,1").replace("P1", "7.0"))} == {"007"}


def test_a_pair_takes_two_columns_and_the_inspiration_comes_first(read):
    rows = read("expiration,inspiration,path,patient,label\nscans/a.png,scans/b é.png,,1,1\n,,scans/c,2,0")
    assert [[path.name for path in row.paths] for row in rows] == [["b é.png", "a.png"], ["c"]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7,0", "7,maybe", "line 4: label is 'maybe'. Write 1 if"),
        ("7,0", "7,2", "line 4: label is '2'"),
        ("7,0", "7,", "line 4: label is ''"),
        ("7,0", "#N/A,0", "line 4: patient is '#N/A'. Give an ID"),
        ("7,0", "1.23E+11,0", "line 4: patient is a number that a spreadsheet has rounded"),
        ("scans/c", "", "line 4: path is empty"),
        ("scans/c", "\n\nscans/d", "line 6: there is no file or folder 'scans/d'. Give a path relative to"),
        ("scans/c", "x" * 5000, "line 4: there is no file or folder"),
        ("scans/c", "link.png", "line 4: 'link.png' is already listed on line 2, under another patient"),
        ("scans/c,7", "./scans/a.png,P1", "is already listed on line 2. Keep one"),
        ("scans/c", "scans", "line 4: 'scans' shares files with the path on line 3"),
        ("scans/a.png", "scans/c/1.dcm", "line 4: 'scans/c' shares files with the path on line 2"),
        ("Canon", "Canon, Inc.", "line 4: it has 5 cells, and the header 4"),
        ("GE", '"GE', "line 2: a quoted cell continues"),
        ("label", "diagnosis", "line 1: the header has no column label"),
        ("path", "inspiration", "line 1: the header has no column expiration"),
        ("scanner", "Label", "line 1: two columns are named 'label'"),
        ("path,patient,label,scanner\n", "", "has no header"),
        (CLEAN, "Bilder\nDatei;Fall;Befund\na.png;P1;1;x", "line 2: the header has no column path or"),
        ("path,patient,label", "File,MRN,ILD", "Its columns are 'File', 'MRN', 'ILD', 'scanner'."),
        (CLEAN, "scans/0001,P1,yes", "has no header"),
        (CLEAN, "path,patient,label\n", "has no cases"),
        (CLEAN, "inspiration,expiration,patient,label\nscans/c,scans/c,1,1", "'scans/c' is in both phases"),
        (CLEAN, "inspiration,expiration,patient,label\nscans/c,,1,1", "line 2: expiration is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line_and_no_patient(read, old, new, message):
    with pytest.raises(LabelsError) as error:
        read(CLEAN.replace(old, new))
    assert message in str(error.value)
    assert "P1" not in str(error.value)


def test_the_first_ten_bad_rows_are_named_at_once(read):
    with pytest.raises(LabelsError, match=r"(?s)line 5:.*line 14:.*\nMore rows with errors: 3\.$"):
        read(CLEAN + "nowhere,1,1\n" * 13)


def test_another_encoding_is_refused_with_the_fix(read):
    with pytest.raises(LabelsError, match="CSV UTF-8"):
        read(CLEAN, "cp1252")


def test_a_formula_is_written_as_text_and_read_back_as_typed(tmp_path):
    (picture := tmp_path / "a.png").touch()
    row = LabelledCase(2, (picture.resolve(),), "-17", True, {"site": "=1+1"})
    write_cases(tmp_path / "cases.csv", [(row, {})])
    assert ",'-17,1,'=1+1" in (tmp_path / "cases.csv").read_text(encoding="utf-8")
    assert read_labels(tmp_path / "cases.csv") == [row]


def test_a_chosen_title_replaces_a_column_of_that_name_and_may_serve_twice(read):
    (row,) = read(
        "Patient,Patient ID,Label,ILD,Room\nDoe,scans,1,0,A",
        path="patient id",
        patient="Patient ID",
        label="ILD",
    )
    assert (row.paths[0].name, row.patient, row.label, row.extra) == ("scans", "scans", False, {"room": "A"})


HEADER = ["path", "patient", "label", "note"]


@pytest.fixture
def read_workbook(tmp_path):
    """Each sheet is a list of rows. A tuple is a value and its number format, or a formula and its result."""
    for name in ("a.png", "b.png", "0002"):
        (tmp_path / name).touch()

    def read_workbook(is_calculated=True, **sheets):
        with xlsxwriter.Workbook(tmp_path / "labels.xlsx") as workbook:
            workbook.calc_on_load = not is_calculated
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                if name == "hidden":
                    sheet.hide()
                for y, x, cell in ((y, x, cell) for y, row in enumerate(rows) for x, cell in enumerate(row)):
                    if not isinstance(cell, tuple):
                        sheet.write(y, x, cell)
                    elif isinstance(cell[0], str):
                        sheet.write_formula(y, x, cell[0], None, cell[1])
                    else:
                        sheet.write(y, x, cell[0], workbook.add_format({"num_format": cell[1]}))
        return read_labels(tmp_path / "labels.xlsx")

    return read_workbook


def test_a_workbooks_cells_are_read_as_they_are_shown(read_workbook):
    cases = [
        ["Our cohort"],
        [],
        HEADER,
        ["a.png", 123456789012345, True, (date(2024, 3, 5), "m/d/yy"), None, "a remark at the side"],
        [],
        [(2, "0000"), (7, "000"), ("=1-1", 0), "two lines,\nwith a, b, c, d"],
        [('="b"&".png"', "b.png"), 12.0, 1, 0.1 + 0.2],
    ]

    rows = read_workbook(notes=[["Patient", "is the ID"]], cases=cases, hidden=[HEADER, ["a.png", 1, 0]])

    assert [(row.line, row.paths[0].name, row.patient, row.label, row.extra["note"]) for row in rows] == [
        (4, "a.png", "123456789012345", True, "2024-03-05"),
        (6, "0002", "007", False, "two lines, with a, b, c, d"),
        (7, "b.png", "12", True, "0.3"),
    ]


@pytest.mark.parametrize(
    ("row", "more", "message"),
    [
        (["a.png", 1234567890123456, 1], {}, "line 2: patient is a number that a spreadsheet has rounded"),
        (["a.png", ("=x()", "#NAME?"), 1], {}, "line 2: patient is '#NAME?'"),
        (["a.png", 1, (0.6, "0")], {}, "line 2: label is '0.6'"),
        (["a.png", 1, "=2>1"], {"is_calculated": False}, "line 2: a formula has not been calculated"),
        (["a.png", 1, 1], {"controls": [HEADER, ["b.png", 2, 0]]}, "in the sheets 'cases', 'controls'"),
    ],
)
def test_a_workbook_that_could_be_misread_is_refused(read_workbook, row, more, message):
    with pytest.raises(LabelsError) as error:
        read_workbook(cases=[HEADER, row], **more)
    assert message in str(error.value)


@pytest.mark.parametrize(("size_mb", "message"), [(21, "over 20 MB when unpacked"), (0, "is damaged")])
def test_a_workbook_that_is_too_large_or_damaged_is_refused(tmp_path, size_mb, message):
    with ZipFile(tmp_path / "labels.xlsx", "w", ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * size_mb * 2**20)
    with pytest.raises(LabelsError, match=message):
        read_labels(tmp_path / "labels.xlsx")
