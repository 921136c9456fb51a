import pytest

from tests.plugin.harness import DEPLOY, PluginOrthanc


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ({"Matsch": {}}, 'Parenchyma has no key "Matsch". Did you mean Match?'),
        ({"Match": {"BodyPart": "CHEST"}}, "Did you mean BodyPartExamined?"),
        ({"Match": {"Rows": "512"}}, "The keys are Modality, BodyPartExamined"),
        ({"Match": {"Modality": []}}, "Parenchyma.Match.Modality must be a string"),
        ({"Match": {"Modality": ["CT", 1]}}, "Parenchyma.Match.Modality must be a string"),
        ({"Match": ["CT"]}, "needs Parenchyma.Match as a JSON object"),
        ({"Node": "lungs"}, 'Parenchyma.Node is "lungs"; it must name one of DicomModalities.'),
        ({"Automatic": "false"}, "Parenchyma.Automatic must be true or false."),
    ],
)
def test_a_wrong_setting_keeps_orthanc_from_starting_and_is_named(tmp_path, plugin, message):
    assert message in failed_start_log(PluginOrthanc(tmp_path, plugin=plugin))


def test_the_section_is_required_so_that_a_misspelt_one_is_noticed(tmp_path):
    orthanc = PluginOrthanc(tmp_path)
    orthanc.settings["Parenchima"] = orthanc.settings.pop("Parenchyma")
    assert "needs Parenchyma as a JSON object" in failed_start_log(orthanc)


def test_an_orthanc_with_no_job_history_is_refused(tmp_path):
    assert "JobsHistorySize is 0" in failed_start_log(PluginOrthanc(tmp_path, JobsHistorySize=0))


def test_orthanc_loads_the_script_even_where_the_parenchyma_package_is_importable(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(DEPLOY.parents[1]))
    with PluginOrthanc(tmp_path) as orthanc:
        assert orthanc.status()["Node"] == "parenchyma"


def failed_start_log(orthanc):
    with pytest.raises(AssertionError, match="SettingError"), orthanc:
        pass
    return orthanc.log
