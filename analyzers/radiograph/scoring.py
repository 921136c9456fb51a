"""A radiograph as a network takes it: cropped, resized, and with its contrast from −1 to 1."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from analyzers.geometry import Floats
from analyzers.models.card import InputSpec
from analyzers.models.inference import Model, load_model
from analyzers.models.store import read_card
from analyzers.protocol import Analyzer, Case
from analyzers.radiograph.selection import ChestRadiograph, choose_chests
from analyzers.results import Attention2d, Result, Score, Status


class PictureBox(NamedTuple):
    """A part of a picture. It indexes an array directly."""

    rows: slice
    columns: slice


def picture_input(picture: Floats, spec: InputSpec) -> tuple[Tensor, PictureBox]:
    """Return the (1, *shape) input of an upright picture from 0 to 1, and the part of it that is used."""
    height, width = picture.shape
    top, bottom, left, right = spec.margins
    box = PictureBox(_inside(height, top, bottom), _inside(width, left, right))
    part = torch.from_numpy(picture[box].astype("float32"))[None, None]
    resized = interpolate(part, spec.shape, mode="bilinear", antialias=True)
    return _standardised(resized)[0], box


def _inside(size: int, before: float, after: float) -> slice:
    return slice(round(size * before), size - round(size * after))


def _standardised(picture: Tensor) -> Tensor:
    """Unlike its least and greatest values, a picture's spread does not hang on a marker or a border."""
    return ((picture - picture.mean()) / (3 * picture.std() + 1e-6)).clamp(-1, 1)


# MERGED: From a study's chests to results.


_HEAT_SIDE = 512


def score_study(analyzer: Analyzer, case: Case, folder: Path) -> list[Result]:
    with case.stage("read"):
        choice = choose_chests(case.study, read_card(folder).input.accepted_views, force=case.options.force)
    done = Result(analyzer.name, analyzer.version, Status.DONE, passed_over=choice.passed_over)
    unread = [f"Another file could not be read. {damage}" for damage in case.study.damaged[:1]]
    with case.stage("score"):
        model = load_model(folder, case.options.device)
        return [
            replace(
                done,
                scores=(_score(chest, model),),
                inputs={"radiograph": chest.source},
                warnings=(*chest.warnings, *unread),
                lifted_limits=chest.lifted_limits,
            )
            for chest in choice.chests
        ]


def _score(chest: ChestRadiograph, model: Model) -> Score:
    input, box = picture_input(chest.picture, model.card.input)
    probability, heat = model.explain(input)
    return model.as_score(probability, Attention2d(chest.picture, _spanning(heat, box, chest.picture.shape)))


def _spanning(heat: Floats, box: PictureBox, shape: tuple[int, ...]) -> Floats:
    """Lay the heat of a part of the picture over the whole. What the model never saw stays cold."""
    top, bottom, left, right = (
        round(edge * _HEAT_SIDE / size)
        for part, size in zip(box, shape, strict=True)
        for edge in (part.start, part.stop)
    )
    whole = np.zeros((_HEAT_SIDE, _HEAT_SIDE), np.float32)
    seen = Image.fromarray(heat).resize((right - left, bottom - top), Image.Resampling.BILINEAR)
    whole[top:bottom, left:right] = np.asarray(seen)
    return whole
