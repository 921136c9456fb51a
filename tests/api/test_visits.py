"""Follow-ups in an output folder that is shared by shards, resumed, or given other studies."""

import shutil
from dataclasses import replace

import pytest
from pydicom import dcmread

import parenchyma
from analyzers.phantom.files import write_series
from tests.api.cohorts import Instant, rows_in, tables_in, write_studies
from tests.follow_up.rescans import with_emphysema, with_noise
from tests.follow_up.visits import visit


@pytest.mark.slow
def test_the_later_study_has_a_follow_up_for_as_long_as_its_prior_is_in_the_cohort(phantom, tmp_path):
    worse = with_noise(with_emphysema(phantom.inspiration, phantom.lungs > 0, 8), 3)
    write_series(worse, tmp_path / "later", StudyInstanceUID="1.2", PatientID="ANONYMOUS")
    write_series(phantom.inspiration, tmp_path / "earlier", StudyInstanceUID="1.1", PatientID="ANONYMOUS")
    shutil.make_archive(tmp_path / "later", "zip", tmp_path / "later")
    manifest, out = tmp_path / "cohort.csv", tmp_path / "out"
    manifest.write_text("id,date,path\nP1,2024-05-06,later.zip\nP1,2021-02-03,earlier\n")

    shards = [parenchyma.analyze(manifest, out=out, shard=f"{number}/2") for number in (1, 2)]

    assert [len(each.studies()) for each in shards] == [1, 1]
    of_shards, objects = tables_in(out), {path: path.read_bytes() for path in out.glob("*/follow_up*")}
    results = parenchyma.analyze(manifest, out=out)
    (change,) = [each for each in results if each.analyzer == "follow_up"]
    assert (change.study, change.prior, change.changed, results.outcomes) == ("1.2", "1.1", True, {"done": 2})
    assert {dcmread(path).StudyInstanceUID for path in change.objects} == {"1.2"}
    assert (tables_in(out), {path: path.read_bytes() for path in objects}) == (of_shards, objects)
    rows = [row for row in rows_in(out / "results.csv") if row["analyzer"] == "follow_up"]
    assert {(row["prior"], row["changed"], row["study_date"]) for row in rows} == {
        ("1.1", "True", "2024-05-06")
    }

    manifest.write_text("id,date,path\nP1,2024-05-06,later.zip\n")
    alone = parenchyma.analyze(manifest, out=out)
    assert ([each.seconds for each in alone.done], list(out.glob("*/follow_up*"))) == (
        [results.done[0].seconds],
        [],
    )


@pytest.fixture
def analyze_years(instant, monkeypatch, tmp_path):
    """Return a function that analyses one patient's visits of these years, each from another issuer."""
    run, manifest = Instant.run, tmp_path / "cohort.csv"

    def run_with_visit(self, case):
        patient, year = case.study.patient, int(case.study.date[:4])
        made = visit(year, study_uid=case.study.uid, patient_id=patient.id, issuer=patient.issuer)
        return [replace(result, visit=made) for result in run(self, case)]

    def analyze(*years):
        manifest.write_text("id,date,path\n" + "".join(f"P,{year}-03-01,{year}/0000\n" for year in years))
        return parenchyma.analyze(manifest, out=tmp_path / "out")

    monkeypatch.setattr(Instant, "run", run_with_visit)
    monkeypatch.setattr("parenchyma.output_folder._stored_header", lambda results: "")
    for year in (2020, 2021, 2022):
        write_studies(tmp_path / str(year), "X", StudyInstanceUID=f"1.{year}", IssuerOfPatientID=f"H{year}")
    return analyze


def test_a_manifests_id_links_visits_at_different_hospitals(analyze_years):
    assert [each.prior for each in analyze_years(2022, 2020, 2021) if each.prior] == ["1.2021", "1.2020"]


def test_a_follow_up_moves_none_of_the_other_columns(analyze_years):
    alone, both = (list(analyze_years(*years).table()[0]) for years in ([2020], [2020, 2022]))

    assert "changed" in both
    assert both[: alone.index("reason")] == alone[: alone.index("reason")]


def test_a_follow_up_that_was_made_again_is_not_shown_with_the_old_figures(analyze_years):
    old = analyze_years(2020, 2022)[-1]

    assert (old.prior, analyze_years(2020, 2021, 2022)[-1].prior) == ("1.2020", "1.2021")
    with pytest.raises(FileNotFoundError, match="replaced by a later run"):
        old.pages  # noqa: B018
