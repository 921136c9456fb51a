"""Reads SEG and SR files with dcmqi, the library that 3D Slicer uses."""

import json
import subprocess
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from tests.peers import PARENCHYMA


class ReadSegment(NamedTuple):
    attributes: dict
    image: sitk.Image

    @property
    def mask(self):
        return sitk.GetArrayFromImage(self.image) == self.attributes["labelID"]

    @property
    def volume_l(self):
        return np.count_nonzero(self.mask) * np.prod(self.image.GetSpacing()) / 1e6

    def on_grid(self, grid):
        """Return the mask on `grid`, placed by dcmqi's geometry. Each voxel must lie on a grid voxel."""
        steps_mm = np.reshape(self.image.GetDirection(), (3, 3)) * self.image.GetSpacing()
        index = grid.to_index_zyx(self.image.GetOrigin() + np.argwhere(self.mask)[:, ::-1] @ steps_mm.T)
        assert np.allclose(index, index.round(), atol=1e-3)
        mask = np.zeros(grid.shape_zyx, bool)
        mask.flat[np.ravel_multi_index(index.round().astype(int).T, mask.shape)] = True
        return mask


def read_seg(path):
    """Return the segments by label."""
    folder = path.with_suffix("")
    folder.mkdir()
    _run("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", folder, "--outputType", "nrrd")
    files = json.loads((folder / "meta.json").read_bytes())["segmentAttributes"]
    return {
        attributes["SegmentLabel"]: ReadSegment(attributes, sitk.ReadImage(folder / f"{number}.nrrd"))
        for number, segments in enumerate(files, 1)
        for attributes in segments
    }


def read_sr(path):
    """Return the measurement groups by tracking identifier."""
    _run("tid1500reader", "--inputDICOM", path, "--outputMetadata", path.with_suffix(".json"))
    groups = json.loads(path.with_suffix(".json").read_bytes())["Measurements"]
    return {group["TrackingIdentifier"]: group for group in groups}


def values_by_code(group):
    """Return each measurement's value and unit, by its code."""
    items = group["measurementItems"]
    return {one["quantity"]["CodeValue"]: (float(one["value"]), one["units"]["CodeValue"]) for one in items}


def _run(program, *arguments):
    done = subprocess.run([PARENCHYMA.with_name(program), *arguments], capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert not [line for line in output.splitlines() if line.startswith(("E:", "F:", "ERROR"))]
