"""These need only torch, numpy and scipy, so that they run on a bare GPU machine too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from analyzers.ct.prm import map_response
from analyzers.phantom.pair import SMALL, make_pair
from analyzers.registration.images import AlignedPair, TissueImage
from analyzers.registration.optimizer import levels_for, register
from analyzers.resampling import DeviceVolume

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU.")


def aligned(pair, device="cpu"):
    scans = ((pair.inspiration, pair.lungs), (pair.expiration, pair.expiratory_lungs))
    images = [
        TissueImage.of(DeviceVolume.of(volume, torch.device(device)), torch.from_numpy(lungs).to(device))
        for volume, lungs in scans
    ]
    levels = levels_for(pair.inspiration.grid, pair.expiration.grid)
    return AlignedPair.of(*images, register(*images, levels))


def errors_mm(pair, result):
    displacement, (starts, ends) = (
        result.deformation.displacement_lps_mm(result.grid),
        np.hsplit(pair.landmarks, 2),
    )
    index = result.grid.to_index_zyx(starts).T
    moves = np.stack(
        [ndimage.map_coordinates(displacement[..., axis], index, order=1) for axis in range(3)], 1
    )
    return np.linalg.norm(starts + moves - ends, axis=1)


def shares_pct(pair, result):
    inspiration, expiration = (
        DeviceVolume.of(each, result.gradient.device) for each in (pair.inspiration, pair.expiration)
    )
    lung = torch.from_numpy(np.flatnonzero(pair.lungs)).to(result.gradient.device)
    counts = np.bincount(map_response(inspiration, lung, expiration, result).classes.cpu())[1:]
    return 100 * counts / counts.sum()


@pytest.mark.slow
def test_lungs_that_slide_50_mm_along_the_ribs_are_followed():
    pair = make_pair(replace(SMALL, sliding=True, diaphragm_mm=50, seed=4))
    result = aligned(pair)
    assert errors_mm(pair, result).mean() < 1
    assert errors_mm(pair, result)[-1000:].mean() < 1  # these lie just under the pleura
    assert result.folded_pct() == 0


@pytest.mark.slow
def test_two_runs_give_the_same_deformation():
    pair = make_pair(SMALL)
    assert torch.equal(aligned(pair).deformation.control_mm, aligned(pair).deformation.control_mm)


@needs_cuda
def test_cuda_agrees_with_the_cpu_and_with_itself():
    pair = make_pair(SMALL)
    first, second = aligned(pair, "cuda"), aligned(pair, "cuda")
    assert torch.equal(first.deformation.control_mm, second.deformation.control_mm)
    assert shares_pct(pair, first) == pytest.approx(shares_pct(pair, aligned(pair)), abs=0.2)
