import pytest
from pydicom import Dataset
from pydicom.uid import CTImageStorage, SecondaryCaptureImageStorage
from sqlalchemy import Engine, event

from node.web.dicomweb import qido
from tests.filled_ledger import fill
from tests.node import tiny
from tests.web.harness import WebHarness
from tests.web.searches import searches_for

STUDIES = {  # by the last digit of the UID
    1: ("Müller^Zoë^^", "100%", "A_1", "20240102", "0815", "Émile^Dr"),
    2: ("MÜLLER-LÜDENSCHEIDT^Max", "1000", "AB1", "20240103", "221530.25", "Who^Dr"),
    3: ("Yamada^Tarou=山田^太郎", "[x]'--", "a_1", "20240104", "", ""),
    4: ("", "", "", "", "", ""),
}
KEYS = ("PatientName", "PatientID", "AccessionNumber", "StudyDate", "StudyTime", "ReferringPhysicianName")


@pytest.fixture(scope="module", autouse=True)
def _studies(web):
    request = Dataset()
    request.RequestedProcedureID, request.ScheduledProcedureStepID = "RP7", "SPS7"
    step = {"PerformedProcedureStepStartDate": "20240103", "PerformedProcedureStepStartTime": "1200"}
    for number, values in STUDIES.items():
        tags = dict(zip(KEYS, values, strict=True)) | {"StudyID": f"S{number}", "PatientAge": "061Y"}
        web.receive(tiny.make_series(f"1.2.{number}", slices=3, SeriesInstanceUID=f"1.3.{number}", **tags))
        if number == 2:
            more = {
                "SeriesInstanceUID": "1.3.9",
                "SOPInstanceUID": "1.4.9",
                "RequestAttributesSequence": [request],
            }
            web.receive([tiny.dose_screen("1.2.2", **tags, **step, **more)])


def last_digits(web, path, keyword="StudyInstanceUID"):
    return [int(found.get(keyword)[-1]) for found in web.search(path)]


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("PatientName=müller^ZOË", [1]),
        ("00100010=Müller*", [1, 2]),
        ("PatientName=M%3Fller^*", [1]),
        ("PatientName=Müller", []),
        ("PatientName=yamada^tarou", [3]),
        ("PatientName=*山田*", [3]),
        ("PatientName=*&PatientID=", [1, 2, 3, 4]),
        ("ReferringPhysicianName=éMILE*", [1]),
        ("PatientID=100%25", [1]),
        ("PatientID=1%25*", []),
        ("PatientID=[x]'--", [3]),
        ("PatientID=[x]*", [3]),
        ("PatientID=[0-9]*", []),
        ("PatientID=' OR ''='", []),
        ("AccessionNumber=A_*", [1]),
        ("AccessionNumber=A%3F1", [1, 2]),
        ("StudyID=S2", [2]),
        ("StudyInstanceUID=1.2.1,1.2.3", [1, 3]),
        ("0020000d=1.2.1%5C1.2.4&StudyInstanceUID=1.2.2", [1, 2, 4]),
        ("StudyDate=20240103", [2]),
        ("StudyDate=-20240103", [1, 2]),
        ("StudyDate=20240103-", [2, 3]),
        ("StudyTime=081500", [1]),
        ("StudyTime=-22", [1, 2]),
        ("StudyTime=0816-221530", [2]),
        ("StudyDate=20240102-20240104&StudyTime=0900-1000", [2, 3]),
        ("StudyDate=20240102-20240104&StudyTime=08", [1]),
        ("StudyDate=20240103-20240104&StudyTime=22-06", [2, 3]),
        ("ModalitiesInStudy=OT", [2]),
        ("ModalitiesInStudy=MR,CT&PatientName=y*", [3]),
    ],
)
def test_studies_are_matched_as_the_standard_says_and_sql_characters_are_literal(web, asked, found):
    assert sorted(last_digits(web, f"/studies?{asked}")) == found


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("/series", [3, 2, 9, 1, 4]),
        ("/studies/1.2.2/series", [2, 9]),
        ("/studies/1.2.2/series?StudyInstanceUID=1.2.1", []),
        ("/series?Modality=OT", [9]),
        ("/series?SeriesNumber=099", [9]),
        ("/series?SeriesInstanceUID=1.3.1,1.3.9", [9, 1]),
        ("/series?PatientID=1000&Modality=CT", [2]),
        ("/series?PerformedProcedureStepStartDate=20240101-&PerformedProcedureStepStartTime=11-13", [9]),
        ("/series?RequestAttributesSequence.RequestedProcedureID=RP*", [9]),
        ("/series?00400275.00400009=SPS7", [9]),
        ("/instances?SOPInstanceUID=1.4.9", [9]),
        (f"/instances?SOPClassUID={SecondaryCaptureImageStorage}", [9]),
        ("/studies/1.2.2/instances?InstanceNumber=1", [2, 9]),
        ("/studies/1.2.2/series/1.3.2/instances", [2, 2, 2]),
        ("/studies/1.2.1/series/1.3.2/instances", []),
    ],
)
def test_series_and_instances_are_matched_at_every_path(web, path, found):
    assert last_digits(web, path, "SeriesInstanceUID") == found


def test_each_level_returns_its_required_attributes_and_those_asked_for(web):
    (study,) = web.search("/studies", PatientID="1000", includefield="00101010,Modality")
    series, _ = web.search("/studies/1.2.2/series")
    image, *_ = web.search("/studies/1.2.2/instances", includefield="ImagePositionPatient")
    (whole,) = web.search("/instances", SOPInstanceUID="1.4.9", includefield="all")

    assert tuple(str(study.get(key)) for key in KEYS) == STUDIES[2]
    assert (study.ModalitiesInStudy, study.PatientAge, "Modality" in study) == (["CT", "OT"], "061Y", False)
    assert (study.NumberOfStudyRelatedSeries, study.NumberOfStudyRelatedInstances) == (2, 4)
    assert (series.Modality, series.SeriesNumber, series.NumberOfSeriesRelatedInstances) == ("CT", 2, 3)
    assert series.RetrieveURL == f"{web.url}/studies/1.2.2/series/1.3.2"
    assert (image.SOPClassUID, image.Rows, image.ImagePositionPatient) == (CTImageStorage, 16, [0, 0, 0])
    assert ("PixelSpacing" in image, "PixelSpacing" in whole) == (False, True)


@pytest.mark.parametrize("path", ["/studies?", "/studies?PatientName=m*&", "/series?", "/instances?"])
def test_pages_add_up_to_the_whole_and_all_but_the_last_say_that_there_is_more(web, path, monkeypatch):
    monkeypatch.setattr(qido, "STUDIES_PER_QUERY", 2)
    whole = web.http.get(path).json()

    pages = [web.http.get(f"{path}limit=1&offset={offset}") for offset in range(len(whole))]

    assert [found for page in pages for found in page.json()] == whole
    assert ["Warning" in page.headers for page in pages] == [True] * (len(whole) - 1) + [False]


def test_results_past_the_cap_are_left_out_with_a_warning(web, monkeypatch):
    monkeypatch.setitem(qido.MAX_RESULTS, qido.QueryLevel.STUDY, 3)

    response = web.http.get("/studies?limit=99&fuzzymatching=true")

    assert len(response.json()) == 3
    assert [warning[:4] for warning in response.headers.get_list("Warning")] == ["299 "] * 2


@pytest.mark.parametrize(
    ("parameter", "warning"),
    [
        ("emptyvaluematching=true", "is not supported. Empty Value Matching has not been performed."),
        ("multiplevaluematching=true", "is not supported. Multiple Value Matching has not been performed."),
        ("emptyvaluematching=false&multiplevaluematching=false", None),
        ("orderby=-StudyDate", "were ignored: orderby."),
        ("_=1700000000&%E8%82%BA%22%0D%0A=SECRET", "were ignored: _, %E8%82%BA%22%0D%0A."),
    ],
)
def test_an_unsupported_parameter_is_ignored_with_a_warning(web, parameter, warning):
    response = web.http.get(f"/studies?PatientID=1000&{parameter}")

    assert (response.status_code, response.text) == (200, web.http.get("/studies?PatientID=1000").text)
    assert [warning in each for each in response.headers.get_list("Warning")] == [True] * bool(warning)


def test_a_search_that_would_open_too_many_files_is_refused_and_not_cut_short(web, monkeypatch):
    monkeypatch.setattr(qido, "MAX_CANDIDATES", 5)

    response = web.http.get("/instances?InstanceNumber=77")

    assert (response.status_code, "Narrow it" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ("PatientNam=SECRET", "'PatientNam' is not a DICOM keyword"),
        ("patientid=SECRET", "'patientid' is not a DICOM keyword"),
        ("0010020=SECRET", "'0010020' is not a DICOM keyword"),
        ("includefield=Nonsense", "'Nonsense' is not a DICOM keyword"),
        ("SeriesNumber=1", "cannot match on SeriesNumber"),
        ("StudyDate=2024-01-02", "YYYYMMDD"),
        ("StudyDate=20240230", "YYYYMMDD"),
        ("StudyDate=20240103-20240102", "ends before it begins"),
        ("StudyTime=22-06", "ends before it begins"),
        ("StudyTime=25", "HHMMSS"),
        ("StudyInstanceUID=1.2.*", "no wildcard"),
        ("PatientID=SECRET&PatientID=SECRET2", "twice"),
        ("PatientID=SECRET%00", "control character"),
        ("limit=-1", "limit takes"),
        ("offset=1e9", "offset takes"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause_and_without_its_values(web, asked, named):
    response = web.http.get(f"/studies?{asked}")

    assert (response.status_code, named in response.text, "SECRET" in response.text) == (400, True, False)


def test_a_search_is_audited_without_its_values(web):
    web.client.search_for_studies(search_filters={"PatientName": "Müller*", "00080020": "20240102"})

    assert web.audit("searched")[-1] == ("viewer", None, "For studies by PatientName, StudyDate: 1 found")


def count_steps(folder, studies):
    """Count SQLite's instructions for each search. Unlike its time, the count does not vary."""
    steps, counted = [], {}

    def watch(connection):
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)

    folder.mkdir()
    with WebHarness(folder) as web:
        fill(web.ledger, studies)
        event.listen(Engine, "begin", watch)
        try:
            for name, path in searches_for(web).items():
                steps.clear()
                counted[name] = len(web.search(path)), len(steps)
        finally:
            event.remove(Engine, "begin", watch)
    return counted


@pytest.mark.slow
def test_no_kind_of_search_does_more_work_in_a_ledger_ten_times_the_size(tmp_path):
    small, large = count_steps(tmp_path / "small", 400), count_steps(tmp_path / "large", 4000)

    without_results = [name for name, (found, _) in small.items() if not found]
    assert without_results == [
        "A name that nobody has",
        "Part of a name that nobody has",
        "A modality that no study has",
    ]
    assert {name: (small[name], large[name]) for name in small if large[name][1] > 2 * small[name][1]} == {}
