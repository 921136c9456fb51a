"""The registration follows motion that the lungs' centres and spreads do not show."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from analyzers.phantom.pair import SMALL, make_pair
from analyzers.registration.images import AlignedPair, TissueImage
from analyzers.registration.optimizer import levels_for, register
from analyzers.resampling import DeviceVolume

CPU = torch.device("cpu")


@pytest.mark.slow
def test_one_lung_rises_while_the_other_falls():
    phantom = make_pair(SMALL)
    scan, grid = phantom.inspiration, phantom.inspiration.grid
    shifts = np.linspace(-1, 1, grid.shape_zyx[2]) * 110 / grid.spacing_zyx_mm[0]
    z = (np.arange(grid.shape_zyx[0])[:, None, None] + shifts).round().clip(0, len(scan.hu) - 1).astype(int)
    hu, lungs = (np.take_along_axis(each, z, 0) for each in (scan.hu, phantom.lungs))
    fixed = TissueImage.of(DeviceVolume.of(scan, CPU), torch.from_numpy(phantom.lungs))
    moving = TissueImage.of(DeviceVolume.of(replace(scan, hu=hu), CPU), torch.from_numpy(lungs))

    aligned = AlignedPair.of(fixed, moving, register(fixed, moving, levels_for(grid)))

    volume_error = (aligned.volume_ratio[aligned.in_lung] - 1).abs()  # a shear changes no volume
    assert volume_error.mean() < 0.05
