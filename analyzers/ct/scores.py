"""A network's view of a scan: the box around the lungs, cut into equal cells that each hold a mean."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analyzers.ct import measures
from analyzers.ct.phases import Phase
from analyzers.ct.registered_pair import MeasuredPair
from analyzers.geometry import Box, Floats, Grid, Hounsfield, Labels, Mask
from analyzers.models.card import InputSpec
from analyzers.models.inference import load_model
from analyzers.models.store import chosen_model_folder
from analyzers.models.tasks import TASKS
from analyzers.protocol import Case
from analyzers.resampling import SLAB_SLICES, apply_along
from analyzers.results import Result, VoxelMap

Layer = Hounsfield | Labels | Floats

# For a card that states no window. Models depend on these, so they never change.
_LUNG_HU = (-1100.0, -100.0)  # air is above 0, so that a bulla differs from what lies outside the lungs
WINDOWS = {
    **dict.fromkeys(("ct", "in", "ex", "in_ex"), _LUNG_HU),
    "prm": (0, 64),
    "jacobian": (0, 4),
    "adi": (0, 1.5),
    "sri": (0, 1),
    "air_change": (-0.2, 0.8),
}


@dataclass(frozen=True)
class PlacedInput:
    values: Tensor  # (channels, z, y, x)
    spans: Grid  # the voxels of the scan that the values cover, edge to edge

    def place(self, heat: Floats) -> VoxelMap:
        """Put a map of any size that spans the input back in the patient."""
        return VoxelMap(heat, _cells_of(self.spans, heat.shape))


def _cells_of(grid: Grid, shape_zyx: Sequence[int]) -> Grid:
    """Return a grid of another shape with the same outer faces."""
    voxels_per_cell = np.divide(grid.shape_zyx, shape_zyx)
    return replace(
        grid,
        shape_zyx=(shape_zyx[0], shape_zyx[1], shape_zyx[2]),
        spacing_zyx_mm=tuple((voxels_per_cell * grid.spacing_zyx_mm).tolist()),
        origin_lps_mm=tuple(grid.to_lps_mm((voxels_per_cell - 1) / 2).tolist()),
    )


def lung_input(layers: Sequence[Layer], in_lung: Mask, grid: Grid, spec: InputSpec) -> PlacedInput:
    """Make a channel of each layer: windowed to 0..1, with 0 outside the lungs, and averaged over cells."""
    box, (low, high) = Box.around(in_lung), spec.window or WINDOWS[spec.kind]
    spans = grid.crop(box)
    inside = torch.from_numpy(in_lung[box].view(np.uint8)).split(SLAB_SLICES)  # bytes multiply faster
    along_z, along_y, along_x = map(_overlaps, spans.shape_zyx, spec.shape)

    def averaged(layer: Layer) -> Tensor:
        planes = [
            along_y @ slab.to(torch.float32, copy=True).clamp_(low, high).sub_(low).mul_(mask) @ along_x.T
            for slab, mask in zip(torch.from_numpy(layer[box]).split(SLAB_SLICES), inside, strict=True)
        ]
        return apply_along(torch.cat(planes), along_z / (high - low), 0).clamp_(max=1)

    return PlacedInput(torch.stack([averaged(layer) for layer in layers]), spans)


def _overlaps(voxels: int, cells: int) -> Tensor:
    """Return the (cells, voxels) share of each cell that each voxel fills."""
    edges = torch.linspace(0, voxels, cells + 1, dtype=torch.float64)
    below = (edges[:, None] - torch.arange(voxels)).clamp(0, 1)
    return (below.diff(dim=0) * cells / voxels).float()


T = TypeVar("T", bound=np.generic)


PAPER_CODES = np.array([0, 8, 32, 64, 8], np.uint8)  # by PRM label


MECHANICS = {
    "jacobian": measures.JACOBIAN,
    "adi": measures.ADI,
    "sri": measures.SRI,
    "air_change": measures.AIR_CHANGE,
}


def _spread(lung_voxels: NDArray[T], in_lung: Mask) -> NDArray[T]:
    layer = np.zeros(in_lung.shape, lung_voxels.dtype)
    layer[in_lung] = lung_voxels
    return layer


def prm_input(codes: Labels, grid: Grid, spec: InputSpec) -> PlacedInput:
    return lung_input([codes], codes > 0, grid, spec)


def pair_input(pair: MeasuredPair, spec: InputSpec) -> PlacedInput:
    """Every input lies on the inspiration, so that its Grad-CAM does too."""
    if spec.kind in MECHANICS:
        in_lung = pair.aligned.in_lung.cpu().numpy()
        layer = _spread(pair.mechanics[MECHANICS[spec.kind]], in_lung)
        return lung_input([layer], in_lung, pair.aligned.grid, spec)
    in_lung, grid, response = pair.inspiration.in_lung, pair.inspiration.cropped.grid, pair.response
    if spec.kind == "prm":
        return prm_input(_spread(PAPER_CODES[response.standard_classes], in_lung), grid, spec)
    layers: list[Layer] = []
    if spec.kind in ("in", "in_ex"):
        layers.append(_spread(response.inspiration_hu, in_lung))
    if spec.kind in ("ex", "in_ex"):
        layers.append(_spread(response.expiration_hu, in_lung))
    return lung_input(layers, in_lung, grid, spec)


def volume_input(inspiration: Phase, spec: InputSpec) -> PlacedInput:
    scan = inspiration.cropped
    return lung_input([scan.hu], inspiration.in_lung, scan.grid, spec)


# MERGED: The networks' scores, added to a CT result that is already whole.


log = logging.getLogger(__name__)

Input = Callable[[InputSpec], PlacedInput]


def inspiration_inputs(inspiration: Phase) -> dict[str, Input]:
    return dict.fromkeys(("copd_ct", "emphysema_ct"), partial(volume_input, inspiration))


def pair_inputs(pair: MeasuredPair) -> dict[str, Input]:
    return {"copd": partial(pair_input, pair), **inspiration_inputs(pair.inspiration)}


def with_scores(result: Result, inputs: Mapping[str, Input], case: Case) -> Result:
    """Score each task that has a model. A score that fails costs only itself, and leaves a warning."""
    for task, make_input in inputs.items():
        try:
            result = _with_score(result, task, make_input, case)
        except Exception:
            log.exception("The %s score failed on study %s", task, case.study.uid)
            # The warning goes to the PACS, and the cause may name the server's folders.
            warning = f"{TASKS[task].title}: not computed, but the measurements are unaffected."
            result = replace(result, warnings=(*result.warnings, warning))
    return result


def _with_score(result: Result, task: str, make_input: Input, case: Case) -> Result:
    if (folder := chosen_model_folder(task, case.options.models)) is None:
        return result
    with case.stage("score"):
        model = load_model(folder, case.options.device)
        placed = make_input(model.card.input)
        probability, heat = model.explain(placed.values)
    attention, findings = placed.place(heat), result.findings
    if findings and case.options.maps:
        findings = replace(findings, maps={**findings.maps, f"{task}_attention": attention})
    return replace(result, findings=findings, scores=(*result.scores, model.as_score(probability, attention)))
