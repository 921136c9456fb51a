"""Adds network scores to a finished CT result, and makes the networks' inputs, for training too.

An input is the bounding box of the lungs, divided into equal cells that each contain the mean of its voxels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from analyzers.ct import measures
from analyzers.ct.phases import Phase
from analyzers.ct.registered_pair import MeasuredPair
from analyzers.geometry import Floats, Grid, Labels
from analyzers.masks import (
    box_around,
)
from analyzers.models.card import InputSpec
from analyzers.models.inference import load_model
from analyzers.models.store import chosen_model_folder
from analyzers.models.tasks import TASKS
from analyzers.protocol import Case
from analyzers.resampling import SLAB_SLICES, apply_along
from analyzers.results import Result, VoxelMap

# Used where a card gives no window. Trained models depend on these values, so they must never change.
_LUNG_WINDOW_HU = (-1100.0, -100.0)  # air maps above 0, so that a bulla differs from the masked background
DEFAULT_WINDOWS = {
    **dict.fromkeys(("ct", "in", "ex", "in_ex"), _LUNG_WINDOW_HU),
    "prm": (0, 64),
    "jacobian": (0, 4),
    "adi": (0, 1.5),
    "sri": (0, 1),
    "air_change": (-0.2, 0.8),
}
PRM_INPUT_VALUES = np.array([0, 8, 32, 64, 8], np.uint8)  # for each PRM label, as in Ho et al. 2021
MECHANICS_BY_KIND = {
    "jacobian": measures.JACOBIAN,
    "adi": measures.ADI,
    "sri": measures.SRI,
    "air_change": measures.AIR_CHANGE,
}


@dataclass(frozen=True)
class NetworkInput:
    values: Tensor  # (channels, z, y, x)
    lung_box: Grid  # the part of the scan that `values` covers

    def to_patient(self, heat: Floats) -> VoxelMap:
        """Give patient coordinates to a map, of any resolution, that covers the same box as the input."""
        voxels_per_cell = np.divide(self.lung_box.shape_zyx, heat.shape)
        grid = replace(
            self.lung_box,
            shape_zyx=(heat.shape[0], heat.shape[1], heat.shape[2]),
            spacing_zyx_mm=tuple((voxels_per_cell * self.lung_box.spacing_zyx_mm).tolist()),
            origin_lps_mm=tuple(self.lung_box.to_lps_mm((voxels_per_cell - 1) / 2).tolist()),
        )
        return VoxelMap(heat, grid)


InputFactory = Callable[[InputSpec], NetworkInput]


def inspiration_inputs(inspiration: Phase) -> dict[str, InputFactory]:
    """Return, for each task that can score one inspiration, the function that makes its input."""
    return dict.fromkeys(("copd_ct", "emphysema_ct"), partial(volume_input, inspiration))


def pair_inputs(pair: MeasuredPair) -> dict[str, InputFactory]:
    return {"copd": partial(pair_input, pair), **inspiration_inputs(pair.inspiration)}


def with_scores(result: Result, inputs: Mapping[str, InputFactory], case: Case) -> Result:
    """Add a score for each task that has a model. If one fails, add a warning and keep the rest."""
    for task, make_input in inputs.items():
        with case.optional_step(f"The {task} score"):
            result = _with_score(result, task, make_input, case)
            continue
        # The warning goes to the PACS, so it leaves out the cause, which may name the server's folders.
        warning = f"{TASKS[task].title}: not computed, but the measurements are unaffected."
        result = replace(result, warnings=(*result.warnings, warning))
    return result


def _with_score(result: Result, task: str, make_input: InputFactory, case: Case) -> Result:
    if (folder := chosen_model_folder(task, case.options.models)) is None:
        return result
    with case.stage("score"):
        model = load_model(folder, case.options.device)
        input = make_input(model.card.input)
        probability, heat = model.explain(input.values)
    attention, findings = input.to_patient(heat), result.findings
    if findings and case.options.maps:
        findings = replace(findings, maps={**findings.maps, f"{task}_attention": attention})
    return replace(result, findings=findings, scores=(*result.scores, model.as_score(probability, attention)))


def volume_input(inspiration: Phase, spec: InputSpec) -> NetworkInput:
    """Make the input of VoxResNet."""
    scan = inspiration.cropped
    return lung_input([scan.hu], inspiration.in_lung, scan.grid, spec)


def pair_input(pair: MeasuredPair, spec: InputSpec) -> NetworkInput:
    """Make one of the eight inputs of 3D-cPRM. All are in the inspiration's space, as is their Grad-CAM."""
    if spec.kind in MECHANICS_BY_KIND:
        in_lung = pair.aligned.in_lung
        channel = pair.on_aligned_grid(MECHANICS_BY_KIND[spec.kind])
        return lung_input([channel], in_lung, pair.aligned.grid, spec)
    inspiration, grid, response = pair.inspiration, pair.inspiration.cropped.grid, pair.response
    if spec.kind == "prm":
        classes = response.standard_classes
        values = inspiration.in_box(
            torch.from_numpy(PRM_INPUT_VALUES).to(classes).index_select(0, classes.int())
        )
        return lung_input([values], values.bool(), grid, spec)
    phases = {"in": response.inspiration_hu, "ex": response.expiration_hu}
    channels = [inspiration.in_box(phases[phase]) for phase in spec.kind.split("_")]
    return lung_input(channels, inspiration.in_lung, grid, spec)


def prm_input(values: Labels, grid: Grid, spec: InputSpec) -> NetworkInput:
    """Make an input from a volume of `PRM_INPUT_VALUES`."""
    return lung_input([torch.from_numpy(values)], torch.from_numpy(values > 0), grid, spec)


def lung_input(channels: Sequence[Tensor], in_lung: Tensor, grid: Grid, spec: InputSpec) -> NetworkInput:
    """Window each channel to 0..1, set it to 0 outside the lungs, and average it down to `spec.shape`."""
    box, (low, high) = box_around(in_lung), spec.window or DEFAULT_WINDOWS[spec.kind]
    lung_box = grid.crop(box)
    masks = in_lung[box].view(torch.uint8).split(SLAB_SLICES)  # uint8 multiplies faster
    along_z, along_y, along_x = (
        _averaging_matrix(voxels, cells).to(in_lung.device)
        for voxels, cells in zip(lung_box.shape_zyx, spec.shape, strict=True)
    )

    def downsample(channel: Tensor) -> Tensor:
        planes = [
            along_y @ slab.to(torch.float32, copy=True).clamp_(low, high).sub_(low).mul_(mask) @ along_x.T
            for slab, mask in zip(channel[box].split(SLAB_SLICES), masks, strict=True)
        ]
        return apply_along(torch.cat(planes), along_z / (high - low), 0).clamp_(max=1)

    return NetworkInput(torch.stack([downsample(channel) for channel in channels]), lung_box)


def _averaging_matrix(voxels: int, cells: int) -> Tensor:
    """Return a (cells, voxels) matrix of the fraction of each cell that each voxel fills."""
    edges = torch.linspace(0, voxels, cells + 1, dtype=torch.float64)
    below = (edges[:, None] - torch.arange(voxels)).clamp(0, 1)
    return (below.diff(dim=0) * cells / voxels).float()
