"""One condition of a rule, against one stored image."""

import re
import subprocess
import sys
from datetime import date, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset, dcmwrite
from pydicom.datadict import keyword_dict
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from analyzers.dicom.part10 import parse_file
from node.config import load_config
from node.config.conditions import read_condition
from node.errors import ConfigError
from node.routing.matching import Attributes
from node.routing.router import priority_of
from tests.dicom.resave import as_enhanced
from tests.node import tiny

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def image(**attributes):
    usual = {
        "SpecificCharacterSet": "ISO_IR 192",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "StudyDescription": "CT Thorax [HR]",
        "SliceThickness": "1.250",
        "PatientName": "Müller^Zoë^^=ミュラー^ゾエ",
        "PatientAge": "045Y",
        "StudyTime": "073059.5",
        "AcquisitionDateTime": "20240102030405.000+0100",
        "BodyPartExamined": "",
        "ImageComments": "left\\right",
        "CTDIvol": 7.3,
        "CalciumScoringMassFactorPatient": 0.7,
        "ProcedureCodeSequence": [item(CodeValue="A1"), item(CodeValue="B2", CodeMeaning="Körper")],
        "RequestAttributesSequence": [item(RequestedProcedureDescription="HRCT chest")],
    }
    return tiny.make_series("1.2.3", slices=1, **usual | attributes)[0]


def header_of(dataset, folder, syntax=ExplicitVRLittleEndian):
    dataset.file_meta.TransferSyntaxUID = syntax
    dcmwrite(folder / "image.dcm", dataset, enforce_file_format=True)
    return parse_file(folder / "image.dcm").header


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    syntaxes = (ExplicitVRLittleEndian, ImplicitVRLittleEndian, ExplicitVRBigEndian)
    found = [header_of(image(), tmp_path_factory.mktemp("image"), syntax) for syntax in syntaxes]
    undefined = image()
    for keyword in ("ProcedureCodeSequence", "RequestAttributesSequence"):
        undefined[keyword].is_undefined_length = True
    return [*found, header_of(undefined, tmp_path_factory.mktemp("image"))]


@pytest.fixture
def load(tmp_path):
    def load(line):
        (tmp_path / "site.yaml").write_text(f"rules:\n- name: a\n  match:\n    {line}\n", encoding="utf-8")
        return load_config(tmp_path / "site.yaml")

    return load


def is_selected(config, header):
    return priority_of(config, ["copd_prm"], lambda: header, "CT1") is not None


@pytest.mark.parametrize(
    ("keyword", "met", "unmet"),
    [
        ("Modality", "ct", "C"),
        ("Modality", "[CR, CT]", "[CR, DX]"),
        ("calling_ae_title", "CT?", "CT??"),
        ("StudyDescription", "'*thorax*'", "thorax"),
        ("StudyDescription", "'*[HR]'", "'*[H]*'"),
        ("ImageType", "AXIAL", "DERIVED"),
        ("ImageType", r"ORIGINAL\PRIMARY\*", r"PRIMARY\*"),
        ("ImageComments", r"left\right", "left"),
        ("SliceThickness", "1.25", "1"),
        ("SliceThickness", "{max: 1.25}", "{max: 1.2}"),
        ("SliceThickness", "[{max: 1}, {min: 1.1, max: 10}]", "[{max: 1}, {min: 10}]"),
        ("Rows", "{min: 9}", "{min: 100}"),
        ("CTDIvol", "7.3", "7.31"),
        ("CalciumScoringMassFactorPatient", "{min: 0.7}", "{min: 0.71}"),
        ("PatientAge", "{min: 18Y, max: 45Y}", "{max: 44Y}"),
        ("PatientAge", "45", "45M"),
        ("PatientAge", "{min: 540M}", "{min: 541M}"),
        ("StudyDate", "2024-01-02", "20240201"),
        ("StudyDate", "{min: 20231231, max: 2024-01-02}", "{min: 2024-01-03}"),
        ("StudyDate", "2024*", "2023*"),
        ("AcquisitionDateTime", "{max: 2024-01-02}", "{max: 2024-01-01}"),
        ("StudyTime", "{min: 7:00, max: 07:30}", "[{min: 19:00}, {max: 07:29}]"),
        ("PatientName", "MÜLLER^ZOË", "Müller"),
        ("PatientName", "ミュラー^*", "Muller^*"),
        ("BodyPartExamined", "[CHEST, {present: false}]", "[CHEST, '*']"),
        ("ExposureTime", "{present: no}", "{max: 1000}"),
        ("ProcedureCodeSequence", "{present: true}", "{present: false}"),
        ("ProcedureCodeSequence.CodeValue", "B2", "C3"),
        ("ProcedureCodeSequence.CodeMeaning", "körper", "koerper"),
        ("RequestedProcedureDescription", "hrct*", "head*"),
    ],
)
def test_a_condition_is_met_or_not_in_every_encoding(load, headers, keyword, met, unmet):
    for written, expected in ((met, True), (unmet, False)):
        config = load(f"{keyword}: {written}")
        assert [is_selected(config, header) for header in headers] == [expected] * len(headers)


def test_a_decimal_comma_in_an_image_is_a_number(tmp_path):
    path = tmp_path / "image.dcm"
    image(SliceThickness="1.250").save_as(path, enforce_file_format=True)
    path.write_bytes(path.read_bytes().replace(b"1.250", b"1,250"))
    assert Attributes(lambda: parse_file(path).header, None).values("SliceThickness") == ["1.250"]


def test_an_enhanced_image_is_read_in_its_functional_groups(load, tmp_path):
    slices = tiny.make_series("1.2.3", slices=3, SliceThickness=2, ConvolutionKernel="B30f")
    (enhanced,) = as_enhanced(slices)
    enhanced.ContrastBolusAgentSequence = [item(CodeValue="1", CodeMeaning="Iohexol")]
    enhanced.PerFrameFunctionalGroupsSequence[2].CTExposureSequence = [item(CTDIvol=8)]
    assert "SliceThickness" not in enhanced
    header = header_of(enhanced, tmp_path)

    met = ["SliceThickness: 2", "CTDIvol: 8", "CTExposureSequence.CTDIvol: 8", "ContrastBolusAgent: io*"]
    assert [
        line for line in [*met, "SliceThickness: 1", "CTDIvol: 9"] if is_selected(load(line), header)
    ] == met


@pytest.mark.parametrize("age", ["", "000Y"])
@pytest.mark.parametrize(("born", "is_adult"), [("20060102", True), ("20060103", False), ("", False)])
def test_a_missing_age_is_worked_out_from_the_birth_date(load, tmp_path, age, born, is_adult):
    header = header_of(image(PatientAge=age, PatientBirthDate=born, StudyDate="20240102"), tmp_path)
    assert is_selected(load("PatientAge: {min: 18Y}"), header) is is_adult
    assert is_selected(load("PatientAge: {max: 17Y}"), header) is (born == "20060103")


@pytest.mark.parametrize(
    ("age", "born", "is_child"), [("", "20240102", False), ("000D", "20240102", True), ("", "20240101", True)]
)
def test_a_birth_date_equal_to_the_study_date_does_not_make_a_newborn(load, tmp_path, age, born, is_child):
    header = header_of(image(PatientAge=age, PatientBirthDate=born, StudyDate="20240102"), tmp_path)
    assert is_selected(load("PatientAge: {max: 17Y}"), header) is is_child
    assert is_selected(load("PatientAge: {present: false}"), header) is not is_child


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "Modalty: CT",
            "line 4: rules[1].match.Modalty. There is no such DICOM keyword. Did you mean Modality?",
        ),
        ("study description: x", "Did you mean StudyDescription?"),
        ("CallingAETitle: CT1", "Did you mean calling_ae_title?"),
        ("ProcedureCodeSequence.CodeValu: x", "Did you mean CodeValue?"),
        ("Modality.CodeValue: x", "Modality is not a sequence"),
        ("ProcedureCodeSequence: x", "Name a keyword inside it after a dot"),
        ("CodeMeaning: x", "such as ProcedureCodeSequence.CodeMeaning"),
        ("TransferSyntaxUID: '1.2*'", "file meta information (group 0002)"),
        ("RedPaletteColorLookupTableData: x", "It contains binary data"),
        ("Modality:", "line 4: rules[1].match.Modality. Expected a value, a 'pattern*'"),
        ("Modality: []", "Expected a value"),
        ("Modality: {min: A}", "It contains text, which has no min or max."),
        ("Modality: CR, DX", "Write a list in brackets"),
        ("Modality: CR|DX", "Write a list in brackets"),
        ("Modality: {present: maybe}", "Write {present: true} or {present: false}."),
        ("SliceThickness: {under: 2}", "{min: …, max: …}"),
        ("SliceThickness: 2,5", "Give a number, such as 2.5."),
        ("SliceThickness: {max: 2,5}", "{min: …, max: …}"),
        ("SliceThickness: <2", "For a range, write {min: …, max: …}."),
        ("StudyDate: 01/02/2024", "Give a date, such as 2024-12-31."),
        ("StudyDate: 20240101-20241231", "For a range, write"),
        ("StudyTime: {min: 19:00, max: 07:00}", "list two ranges"),
        ("PatientAge: adult", "Give an age, such as 18Y"),
        ("StudyDescription: *chest*", "put 'single quotes' around a value that contains ${...}, *"),
        ("StudyDescription: “*chest*”", "curly quotes"),
        ("StudyDescription: '.*chest.*'", "not a regular expression"),
    ],
)
def test_a_condition_that_could_never_be_met_is_refused_with_its_fix(load, line, message):
    with pytest.raises(ConfigError) as error:
        load(line)
    assert message in str(error.value)


def test_every_keyword_can_be_read_from_an_image(headers):
    attributes = Attributes(lambda: headers[1], "CT1")
    found = {keyword for keyword in keyword_dict if keyword and attributes.values(keyword)}
    assert found == {element.keyword for element in image() if element.value != ""} - {"PixelData"} | {
        "RequestedProcedureDescription"
    }


@seeded
@given(st.text("ab*?[]!-", min_size=1, max_size=6), st.text("aAb[]!-", min_size=1, max_size=6))
def test_a_pattern_means_what_its_regular_expression_would(pattern, value):
    expression = "".join({"*": ".*", "?": "."}.get(each, re.escape(each)) for each in pattern)
    expected = re.fullmatch(expression, value, re.IGNORECASE) is not None
    assert read_condition("StudyDescription", pattern).is_met([value]) is expected


def test_no_pattern_takes_exponential_time():
    """Backtracking would need about 10^60 steps, so the timeout is no measure of speed."""
    script = (
        "from node.config.conditions import read_condition;"
        "assert not read_condition('ImageComments', '*a?' * 30 + '*b').is_met(['a' * 10_000])"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@seeded
@given(st.dates(date(1900, 1, 1), date(2100, 1, 1)), st.integers(-400, 400), st.integers(0, 400))
def test_a_range_of_dates_includes_the_days_between_its_ends(day, offset, length):
    first = day + timedelta(offset)
    last = first + timedelta(length)
    condition = read_condition("StudyDate", {"min": first.isoformat(), "max": f"{last:%Y%m%d}"})
    assert condition.is_met([f"{day:%Y%m%d}"]) is (first <= day <= last)


@seeded
@given(st.times(), st.times())
def test_a_latest_time_includes_its_whole_minute(time, latest):
    condition = read_condition("StudyTime", {"max": f"{latest:%H:%M}"})
    assert condition.is_met([f"{time:%H%M%S.%f}"]) is (
        (time.hour, time.minute) <= (latest.hour, latest.minute)
    )


@seeded
@given(st.integers(0, 999), st.integers(0, 83))
def test_an_age_in_months_is_exactly_one_age_in_years(months, years):
    assert read_condition("PatientAge", f"{years}Y").is_met([f"{months:03}M"]) is (months // 12 == years)


@seeded
@given(
    st.sampled_from(["PatientAge", "StudyDate", "StudyTime", "KVP", "PatientName"]),
    st.text("0123456789:.-eYM *٣", max_size=10) | st.text(max_size=6),
)
def test_any_text_is_rejected_with_advice_or_matches_itself(keyword, text):
    advice = None
    try:
        assert read_condition(keyword, text).is_met([text.strip()])
    except ValueError as error:
        advice = str(error)
    assert advice is None or advice.startswith(("Give ", "It ", "Expected ", "A pattern "))
