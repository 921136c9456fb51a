"""Finding a radiograph's lung fields, and declining it without them."""

import numpy as np
import pytest
import torch
from PIL import Image

from analyzers.errors import UnfitInputError
from analyzers.networks.lung_fields import WEIGHTS, LungFieldNetwork
from analyzers.radiograph.lung_fields import field_probability, why_no_fields
from analyzers.radiograph.selection import choose_chests
from tests.radiograph.films import film, study_of


def dice(probability, mask):
    found = np.asarray(Image.fromarray(probability).resize(mask.shape[::-1])) > 0.5
    return 2 * (found & mask).sum() / (found.sum() + mask.sum())


@pytest.fixture
def lungs(phantom, picture):
    """The projection of the phantom's lungs onto its radiograph."""
    return np.asarray(Image.fromarray(phantom.lungs[::-1].any(1)).resize(picture.shape[::-1]))


@pytest.mark.parametrize("margins", [0, ((20, 200), (150, 30))])
def test_the_phantoms_fields_are_the_projection_of_its_lungs(picture, lungs, margins):
    picture, lungs = np.pad(picture, margins), np.pad(lungs, margins)
    assert dice(field_probability(picture), lungs) > 0.85
    assert why_no_fields(picture) is None


def test_consolidated_lung_stays_in_its_field(picture, lungs):
    lungs = lungs & (np.indices(lungs.shape)[1] < 120)
    dense = np.where(lungs, 0.6 + 0.3 * picture, picture)
    assert dice(field_probability(dense), field_probability(picture) > 0.5) > 0.9
    assert why_no_fields(dense) is None


def test_the_fields_depend_on_neither_the_scale_of_brightness_nor_the_batch(picture):
    network, alone = LungFieldNetwork().load(WEIGHTS, "cpu"), torch.from_numpy(picture)[None, None]
    batch = torch.cat([torch.zeros_like(alone), 2 * alone - 1])
    torch.testing.assert_close(network(batch)[1].sigmoid(), network(alone)[0].sigmoid(), atol=0.02, rtol=0)


def test_images_without_two_lungs_have_no_fields(picture, knee):
    for image in (np.zeros_like(picture), np.ones_like(picture), picture[:, :120], knee):
        assert "lung fields could not be found" in why_no_fields(image)


def test_noise_has_no_fields():
    random = np.random.default_rng(0)
    images = [random.random((side, side), np.float32) for side in (64, 112, 256) for _ in range(10)]
    assert all(map(why_no_fields, images))


def test_the_reason_names_the_end_of_the_lungs_that_is_cut_off(picture):
    assert "tops of the lungs are cut off" in why_no_fields(picture[90:])
    assert "bases of the lungs are cut off" in why_no_fields(picture[:130])


@pytest.mark.parametrize("force", [False, True])
def test_a_chest_without_its_bases_is_declined_only_if_the_model_needs_fields(picture, tmp_path, force):
    study = study_of(tmp_path, film(picture[:145]))
    assert len(choose_chests(study, ["PA"], force=force).chests) == 1
    with pytest.raises(UnfitInputError, match="bases of the lungs are cut off"):
        choose_chests(study, ["PA"], force=force, needs_fields=True)
