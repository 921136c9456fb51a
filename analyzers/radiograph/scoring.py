"""From a study's chests to results."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from analyzers.geometry import Floats
from analyzers.inputs.picture import PictureBox, picture_input
from analyzers.models.folder import read_card
from analyzers.models.inference import Model, load_model
from analyzers.protocol import Analyzer, Case
from analyzers.radiograph.selection import Chest, choose_chests
from analyzers.results import Attention2d, Result, Score, Status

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


def _score(chest: Chest, model: Model) -> Score:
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
