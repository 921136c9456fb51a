"""The page for a patient."""

import re

import pytest

from node.ledger import admin_actions
from node.retention import delete_study
from tests.console.harness import HTML_NAME, listed, text_of
from tests.priors.visits import Scan

pytestmark = pytest.mark.slow


def analysed(console, year, **attributes):
    console.analyse((scan := Scan(year, **attributes)).images)
    for _ in range(2):
        console.review()
    return scan


def patient_page(console, scan):
    return console.page(re.search(r'href="(/patients/[^"]+)"', console.page(f"/studies/{scan.uid}"))[1])


def dates_with_figures(page):
    return re.findall(r'<th scope="row"><a href="/studies/[^"]+">([\d-]+)</a>', page)


def test_the_page_has_the_patients_studies_and_one_persons_valid_figures(console):
    tags = {"PatientID": "<b>P/1", "PatientName": HTML_NAME, "IssuerOfPatientID": "A", "PatientSex": "F"}
    retracted, prior, later = (analysed(console, year, **tags) for year in (2018, 2020, 2024))
    stranger = analysed(console, 2016, **tags | {"PatientSex": "M"})
    analysed(console, 2022, **tags | {"IssuerOfPatientID": "B"})
    console.do(lambda ledger: admin_actions.retract(ledger, ledger.find_study(retracted.uid), "admin"))
    assert 'id="comparison"' not in patient_page(console, prior)
    for _ in range(2):
        console.review()

    page = patient_page(console, prior)

    assert listed(page) == [later.uid, prior.uid, retracted.uid, stranger.uid]
    assert dates_with_figures(page) == [prior.date, later.date]
    assert "leaves out 1 CT result" in text_of(page)
    assert f"since the CT of {prior.date}" in text_of(page.partition('id="comparison"')[2])
    assert console.user.get(re.search(r'<img src="(/studies/[^"]+)"', page)[1]).status_code == 200
    assert "<img src=x" not in page
    assert "<b>P/1" not in page


def test_a_placeholder_id_lists_no_other_study(console):
    _, later = (analysed(console, year, PatientID="ANON") for year in (2020, 2024))
    page = patient_page(console, later)
    assert (listed(page), dates_with_figures(page)) == ([later.uid], [])


def test_a_comparison_says_why_its_figures_are_gone_once_its_prior_is_deleted(console):
    prior, later = (analysed(console, year, PatientID="P2") for year in (2020, 2024))
    assert f"since the CT of {prior.date}" in text_of(console.find("P2").text)

    delete_study(console.site, prior.uid, "admin", force=True)

    page = text_of(console.page(f"/studies/{later.uid}"))
    assert "its figures and pages are gone" in page
    assert prior.date not in page


def test_a_study_without_figures_is_not_given_those_of_another_person_with_its_id(console):
    own = analysed(console, 2020, PatientID="P3", PatientBirthDate="19500101")
    analysed(console, 2022, PatientID="P3", PatientBirthDate="19770707")
    without = analysed(console, 2024, PatientID="P3", PatientBirthDate="19500101", SeriesDescription="Other")

    assert dates_with_figures(patient_page(console, without)) == [own.date]
