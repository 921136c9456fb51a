"""Follow-ups in an output folder that is shared by shards, resumed, or given other studies."""

import shutil

import pytest
from pydicom import dcmread

import parenchyma
from analyzers.phantom.files import write_series
from tests.api.cohorts import rows_in, tables_in
from tests.follow_up.rescans import with_emphysema, with_noise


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
