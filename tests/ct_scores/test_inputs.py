import numpy as np
import pytest
import SimpleITK as sitk
import torch

from analyzers.ct import measures
from analyzers.ct.scores import lung_input, pair_input, volume_input
from analyzers.errors import UnfitInputError
from analyzers.geometry import Grid, Source, Volume
from analyzers.models.card import InputSpec
from analyzers.phantom.files import write_series
from analyzers.protocol import Options
from analyzers.results import VoxelMap
from analyzers.volume_files import write_map
from parenchyma.training.preprocessing import load_pair, load_volume, measure_pair


def spec(kind, **more):
    return InputSpec(**{"kind": kind, "shape": (32, 32, 32), **more})


def input_of(channel, lung, grid, card):
    return lung_input([torch.from_numpy(channel)], torch.from_numpy(lung), grid, card)


def save_map(values, path):
    write_map(VoxelMap(values, Grid(values.shape, (2, 1, 1.5), (-40, 10, 300))), path)
    return path


def quarters():
    """A block of lung with a class in each quarter of its width, off centre in its image."""
    labels = np.zeros((70, 50, 80), np.uint8)
    labels[3:67, 2:42, 11:75] = np.repeat([1, 2, 3, 4], 16)
    return labels


def test_a_prm_becomes_the_papers_codes_over_the_box_of_the_lungs(tmp_path):
    sample = load_pair([save_map(quarters(), tmp_path / "prm.nii.gz")], spec("prm"), Options())

    expected = torch.tensor([8, 32, 64, 8]).repeat_interleave(8) / 64
    torch.testing.assert_close(sample.input, expected.expand(1, 32, 32, 32))
    assert sample.measurements == {"fsad_pct": 25, "emphysema_pct": 25}


def test_a_prm_saved_as_floats_on_other_axes_gives_the_same_input(tmp_path):
    labels = quarters()
    labels[50:67, 2:9, 11:20] = 3
    clean = save_map(labels, tmp_path / "clean.nii")
    turned = sitk.DICOMOrient(sitk.ReadImage(clean, sitk.sitkFloat32), "IRA")
    sitk.WriteImage(turned, tmp_path / "turned.nii")

    first, second = (load_pair([path], spec("prm"), Options()) for path in (clean, tmp_path / "turned.nii"))
    assert torch.equal(first.input, second.input)


def test_every_voxel_counts_the_same_wherever_it_lies_in_its_cell():
    grid, lung = Grid((75, 41, 100), (1, 1, 1), (0, 0, 0)), np.ones((75, 41, 100), bool)
    for place in [(0, 0, 0), (37, 20, 3), (38, 21, 4), (74, 40, 99)]:
        codes = np.zeros(lung.shape, np.uint8)
        codes[place] = 64
        assert input_of(codes, lung, grid, spec("prm")).values.mean() == pytest.approx(1 / lung.size)


def test_ct_is_windowed_as_the_card_says_and_nothing_outside_the_lungs_shows():
    hu, lung = np.full((8, 8, 8), 700, np.int16), np.ones((8, 8, 8), bool)
    hu[:4], hu[4], lung[:, 3] = -900, -2048, False
    card = spec("ct", shape=(8, 8, 8), window=(-1000, -600))

    values = input_of(hu, lung, Grid(hu.shape, (1, 1, 1), (0, 0, 0)), card).values[0]

    assert values[:, 0, 0].tolist() == pytest.approx([0.25] * 4 + [0] + [1] * 3)
    assert not values[:, 3].any()


def test_a_cell_is_placed_back_where_its_voxels_lie_in_a_tilted_scan():
    axes = ((0, 0.28, 0.96), (0, 0.96, -0.28), (1, 0, 0))
    grid, lung = Grid((70, 50, 110), (2.5, 0.7, 0.9), (-40, 10, 300), axes), np.zeros((70, 50, 110), bool)
    codes = np.zeros(lung.shape, np.uint8)
    lung[3:67, 5:37, 9:105], codes[61:63, 8, 15:18] = True, 64

    network_input = input_of(codes, lung, grid, spec("prm"))
    attention = network_input.to_patient(network_input.values[0].numpy())

    (cell,) = np.argwhere(attention.values > 0.5)
    assert attention.grid.to_lps_mm(cell) == pytest.approx(grid.to_lps_mm((61.5, 8, 16)))


@pytest.mark.parametrize(
    "values",
    [np.int16([0, -850]), np.uint8([0, 6]), np.uint8([0, 0]), np.float32([0, 1.5]), np.float32([0, np.nan])],
    ids=["ct", "thirds", "empty", "fractions", "nan"],
)
def test_a_single_nifti_file_that_is_not_a_prm_is_declined(values, tmp_path):
    path = save_map(np.resize(values, (8, 8, 8)), tmp_path / "other.nii")
    with pytest.raises(UnfitInputError, match=r"other\.nii is not a response map"):
        load_pair([path], spec("prm"), Options())


@pytest.mark.parametrize("load", [load_pair, load_volume])
@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["empty"], "No DICOM study"),
        (["head"], "No series of this study is an axial CT of the lungs"),
        (["head", "other"], "contains 2 studies"),
        (["head", "scan.nii"], "mixes NIfTI and DICOM"),
        (["scan.nii", "gone.nii"], "cannot be read as NIfTI"),
    ],
)
def test_a_case_that_is_not_one_chest_study_is_declined(load, names, reason, tmp_path):
    hu = np.full((8, 24, 24), -1000, np.int16)
    hu[:, 6:18, 6:18] = 40
    for name in ("head", "other"):
        write_series(Volume(hu, Grid(hu.shape, (2, 2, 2), (0, 0, 0)), Source("", "")), tmp_path / name)
    (tmp_path / "empty").mkdir()
    save_map(hu, tmp_path / "scan.nii")

    with pytest.raises(UnfitInputError, match=reason):
        load([tmp_path / name for name in names], spec("in"), Options())


@pytest.fixture(scope="module")
def pair(phantom_folder):
    return measure_pair([phantom_folder / "expiration", phantom_folder / "inspiration"], Options())


def mean_in_lungs(pair, kind):
    """Recover the mean value in the lungs, by undoing a wide window and the zero background."""
    wide, below = (pair_input(pair, spec(kind, window=w)).values for w in ((-2000, 2000), (-3000, -2999)))
    return (wide.double().sum((1, 2, 3)) / below[0].sum() * 4000 - 2000).tolist()


@pytest.mark.slow
def test_the_ct_inputs_keep_each_phases_mean_density(pair, phantom):
    inhaled, exhaled = mean_in_lungs(pair, "in_ex")

    assert inhaled == pytest.approx(phantom.inspiration.hu[phantom.lungs > 0].mean(), abs=25)
    assert exhaled == pytest.approx(phantom.expiration.hu[phantom.expiratory_lungs > 0].mean(), abs=40)
    assert mean_in_lungs(pair, "in") + mean_in_lungs(pair, "ex") == pytest.approx([inhaled, exhaled])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "measure"),
    {
        "jacobian": measures.JACOBIAN,
        "adi": measures.ADI,
        "sri": measures.SRI,
        "air_change": measures.AIR_CHANGE,
    }.items(),
)
def test_a_mechanics_input_keeps_its_mean_and_fits_its_default_window(pair, kind, measure):
    assert mean_in_lungs(pair, kind) == pytest.approx([pair.mechanics[measure].mean().item()], abs=0.005)
    assert 0.1 < pair_input(pair, spec(kind)).values[0, 12:20, 12:20, 4:8].mean() < 0.9


@pytest.mark.slow
def test_a_single_scan_is_declined_where_a_pair_is_needed(phantom_folder):
    with pytest.raises(UnfitInputError, match="no inspiratory and expiratory pair"):
        load_pair([phantom_folder / "inspiration"], spec("prm"), Options())


@pytest.mark.slow
def test_nifti_scans_give_the_inputs_that_their_dicom_gives(pair, phantom, tmp_path):
    paths = [tmp_path / "a.nii", tmp_path / "b.nii"]
    for volume, path in zip((phantom.expiration, phantom.inspiration), paths, strict=True):
        write_map(VoxelMap(volume.hu, volume.grid), path)

    sample = load_pair(paths, spec("prm"), Options())
    volume = load_volume(paths, spec("ct"), Options()).input

    assert (sample.input - pair_input(pair, spec("prm")).values).abs().mean() < 0.002
    torch.testing.assert_close(volume, volume_input(pair.inspiration, spec("ct")).values)
    for key, pct in sample.measurements.items():
        assert pct == pytest.approx(phantom.truth["whole_lung"][key], abs=3)


@pytest.mark.slow
def test_a_child_is_declined_for_training_unless_forced(phantom, tmp_path):
    write_series(phantom.inspiration, tmp_path, PatientBirthDate="", PatientAge="012Y")

    with pytest.raises(UnfitInputError, match="under 18"):
        load_volume([tmp_path], spec("ct"), Options())
    assert load_volume([tmp_path], spec("ct"), Options(force=True)).input.shape == (1, 32, 32, 32)
