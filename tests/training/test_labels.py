from dataclasses import replace

import pytest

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

    def read(text, encoding="utf-8"):
        (folder / "labels.csv").write_bytes(text.encode(encoding))
        return read_labels("cohort/labels.csv")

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
