"""Scores the chest radiographs of a study. Training uses the same preprocessing, `picture_input`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from analyzers.dicom.facts import read_acquisition
from analyzers.geometry import Floats
from analyzers.models.card import InputSpec
from analyzers.models.inference import Model, load_model
from analyzers.models.store import read_card
from analyzers.protocol import Analyzer, Case
from analyzers.radiograph.selection import choose_chests
from analyzers.results import Attention2d, OutlinedArea, Result, Score, Status

Crop = tuple[slice, slice]  # rows and columns

_HEAT_MAP_SIDE_PX = 512


def score_study(analyzer: Analyzer, case: Case, folder: Path) -> list[Result]:
    """Return a result for each scorable chest radiograph, using the model in `folder`."""
    with case.stage("read"):
        spec = read_card(folder).input
        selection = choose_chests(
            case.study, spec.accepted_views, force=case.options.force, needs_fields=spec.within_lung_fields
        )
    done = Result(analyzer.name, analyzer.version, Status.DONE, passed_over=selection.passed_over)
    unreadable = [f"Another file could not be read. {damage}" for damage in case.study.damaged[:1]]
    with case.stage("score"):
        model = load_model(folder, case.options.device)
        return [
            replace(
                done,
                scores=(_score(chest.picture, model),),
                inputs={"radiograph": chest.source},
                acquisitions={"radiograph": read_acquisition(chest.source)},
                warnings=(*chest.warnings, *unreadable),
                lifted_limits=chest.lifted_limits,
            )
            for chest in selection.chests
        ]


def picture_input(picture: Floats, spec: InputSpec) -> tuple[Tensor, Crop]:
    """Crop, resize and normalise an upright picture. Return the (1, *shape) input in −1..1, and the crop."""
    height, width = picture.shape
    top, bottom, left, right = spec.margins
    crop = _without_margins(height, top, bottom), _without_margins(width, left, right)
    cropped = torch.from_numpy(picture[crop].astype("float32"))[None, None]
    resized = interpolate(cropped, spec.shape, mode="bilinear", antialias=True)
    # Scale by the standard deviation, because a marker or a border can set the minimum and maximum.
    return ((resized - resized.mean()) / (3 * resized.std() + 1e-6)).clamp(-1, 1)[0], crop


def _without_margins(size: int, before: float, after: float) -> slice:
    return slice(round(size * before), size - round(size * after))


def _score(picture: Floats, model: Model) -> Score:
    input, crop = picture_input(picture, model.card.input)
    probability, heat = model.explain(input)
    fields = model.lung_fields(input)
    outline = None if fields is None else OutlinedArea("Lung fields, from which the score is taken", fields)
    heat = _uncrop(heat, crop, picture.shape)
    attention = Attention2d(picture, heat, outline=outline, is_relative=model.has_typical_features)
    return model.as_score(probability, attention)


def _uncrop(heat: Floats, crop: Crop, shape: tuple[int, ...]) -> Floats:
    """Extend the heat map of a crop to the whole picture, with zeros in the margins."""
    top, bottom, left, right = (
        round(edge * _HEAT_MAP_SIDE_PX / size)
        for part, size in zip(crop, shape, strict=True)
        for edge in (part.start, part.stop)
    )
    whole = np.zeros((_HEAT_MAP_SIDE_PX, _HEAT_MAP_SIDE_PX), np.float32)
    resized = Image.fromarray(heat).resize((right - left, bottom - top), Image.Resampling.BILINEAR)
    whole[top:bottom, left:right] = np.asarray(resized)
    return whole
