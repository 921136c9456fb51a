import numpy as np
import pytest

from analyzers.results import Status, VoxelMap
from analyzers.volume_files import write_map
from tests.chests import StudyOnDisk, cropped, lobes_of, painted, results_in


def true_volumes(phantom, measure):
    """A lung's volume may be 3 % off, and a lobe's by 3 % of its lung."""
    litres = {region: figures[measure] for region, figures in phantom.truth.items()}
    return {
        region: {"volume_l": pytest.approx(volume_l, abs=0.03 * litres[f"{region.split('_')[0]}_lung"])}
        for region, volume_l in litres.items()
    }


def done(results):
    return [name for name, result in results.items() if result.status is Status.DONE]


def test_an_enhanced_ct_gets_its_volumes_and_one_sentence_on_what_is_withheld(phantom, analyze_variant):
    results = analyze_variant(painted(phantom.inspiration, phantom.blood, 200).hu)
    assert done(results) == ["lung_volumes"]
    assert results["lung_volumes"].measurements == true_volumes(phantom, "inspiratory_volume_l")
    assert "L: upper lobe" in results["lung_volumes"].findings.summary
    withheld = results["lung_volumes"].findings.summary.split("). ", 1)[1]
    assert withheld.startswith("Emphysema and density figures are withheld because intravenous contrast")


@pytest.mark.parametrize(
    ("attributes", "words"),
    [({"SliceThickness": 8}, "8 mm thick"), ({"LossyImageCompression": "01"}, "lossy")],
)
def test_thick_or_lossy_images_get_their_volumes(phantom, analyze_variant, attributes, words):
    results = analyze_variant(**attributes)
    assert done(results) == ["lung_volumes"]
    assert words in results["lung_volumes"].findings.summary


def test_a_lone_expiration_gets_its_volume_and_is_not_called_an_inspiration(phantom, phantom_folder):
    results = results_in(phantom_folder / "expiration")
    assert done(results) == ["lung_volumes"]
    assert results["lung_volumes"].measurements == true_volumes(phantom, "expiratory_volume_l")
    assert list(results["lung_volumes"].inputs) == ["scan"]
    assert "may not be a full inspiration" in results["lung_volumes"].findings.summary


@pytest.mark.parametrize(
    ("attributes", "words"), [({"SliceThickness": 12}, "is 10 mm"), ({"PatientAge": "012Y"}, "under 18")]
)
def test_a_scan_that_is_unfit_for_volumes_is_declined(analyze_variant, attributes, words):
    results = analyze_variant(**attributes)
    assert done(results) == []
    assert words in results["lung_volumes"].reason


def test_the_expiration_does_not_stand_in_for_an_inspiration_that_is_cut(phantom, tmp_path):
    study = StudyOnDisk(tmp_path)
    study.add(cropped(phantom.inspiration, z=slice(np.flatnonzero(phantom.lungs.any((1, 2)))[-12])))
    study.add(phantom.expiration)
    results = results_in(tmp_path)
    assert done(results) == []
    assert "cut by the top" in results["lung_volumes"].reason


def test_supplied_lobes_get_their_volumes(phantom, analyze_variant, tmp_path_factory):
    path, lobes = tmp_path_factory.mktemp("mask") / "lobes.nii", lobes_of(phantom.lungs)
    write_map(VoxelMap(lobes, phantom.inspiration.grid), path)
    found = analyze_variant(options={"masks": {"lobes": path}}, SliceThickness=8)["lung_volumes"].measurements
    assert found["left_lower_lobe"]["volume_l"] == pytest.approx(np.sum(lobes == 5) * 1e-5, rel=0.03)


def test_a_lifted_limit_is_a_caveat_in_the_summary(analyze_variant):
    result = analyze_variant(options={"force": True}, SliceThickness=8)["lung_density"]
    assert result.lifted_limits == (
        'In series 1 "Chest", slices are 8 mm thick, which hides some emphysema.',
    )
    assert result.findings.summary.endswith("Caveat: slices are 8 mm thick, which hides some emphysema.")
