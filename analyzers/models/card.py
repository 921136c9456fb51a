"""The schema of card.json: a model's task, input, training data and performance. It names no patient."""

from datetime import date
from math import prod
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from analyzers.models.tasks import TASKS
from analyzers.results import Evidence

FORMAT = 1
MAX_NAME_LENGTH = 64
NAME_PATTERN = rf"^[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}$"  # usable as a folder name
# Per channel.
MAX_INPUT_VALUES = {
    "cprm": 128**3,
    "voxresnet": 256**3,
    "densenet_wildcat": 2048**2,
    "dinov2_wildcat": 1036**2,
}

NetworkName = Literal["cprm", "voxresnet", "densenet_wildcat", "dinov2_wildcat"]
InputKind = Literal["radiograph", "prm", "in", "ex", "in_ex", "jacobian", "adi", "sri", "air_change", "ct"]
Fraction = Annotated[float, Field(ge=0, le=1)]
_Margin = Annotated[float, Field(ge=0, le=0.3)]


class StrictRecord(BaseModel):
    """Immutable, and rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Dinov2Spec(StrictRecord):
    """The size of a DINOv2 encoder. The limits are those of ViT-L, and stop a card from exhausting memory."""

    width: int = Field(ge=1, le=1024)
    layers: int = Field(ge=1, le=24)
    heads: int = Field(ge=1)
    patch_px: int = Field(ge=8, le=32)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError("the width must be a multiple of the number of heads")
        return self


class InputSpec(StrictRecord):
    """The input of a network, which sets the preprocessing for both training and inference."""

    kind: InputKind
    shape: tuple[Annotated[int, Field(ge=8, le=2048)], ...]  # (rows, columns) or (z, y, x)
    accepted_views: tuple[Literal["PA", "AP"], ...] = ()  # of a radiograph
    margins: tuple[_Margin, _Margin, _Margin, _Margin] = (0, 0, 0, 0)  # cropped: top, bottom, left, right
    window: tuple[float, float] | None = None  # of a volume: the values that become 0 and 1
    encoder: Literal["densenet121", "densenet121_early"] | Dinov2Spec = "densenet121"  # of a radiograph
    within_lung_fields: bool = False  # pool only there, and decline a radiograph whose fields are not found

    @property
    def channels(self) -> int:
        return 2 if self.kind == "in_ex" else 1

    @property
    def network(self) -> NetworkName:
        if self.kind == "radiograph":
            return "dinov2_wildcat" if isinstance(self.encoder, Dinov2Spec) else "densenet_wildcat"
        return "voxresnet" if self.kind == "ct" else "cprm"

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        is_radiograph = self.kind == "radiograph"
        if len(self.shape) != (axes := 2 if is_radiograph else 3):
            raise ValueError(f"the shape of a {self.kind} input must have {axes} numbers")
        if is_radiograph and (min(self.shape) < 64 or not self.accepted_views):
            raise ValueError("a radiograph input needs at least 64 pixels a side, and accepted_views")
        if not is_radiograph and (self.within_lung_fields or self.encoder != "densenet121"):
            raise ValueError("encoder and within_lung_fields are for radiographs")
        if self.within_lung_fields and any(self.margins):
            raise ValueError("within_lung_fields needs the whole radiograph, so it takes no margins")
        if isinstance(self.encoder, Dinov2Spec) and any(side % self.encoder.patch_px for side in self.shape):
            raise ValueError(f"the shape must be a multiple of the patch, {self.encoder.patch_px} pixels")
        if prod(self.shape) > (limit := MAX_INPUT_VALUES[self.network]):
            raise ValueError(f"the shape is too large: the limit is {limit:,} values")
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("a window must give its lower value first")
        return self


class Counts(StrictRecord):
    positive: int = Field(ge=0)
    negative: int = Field(ge=0)


class AucFigure(StrictRecord):
    """An AUC, with its 95 % confidence interval from a bootstrap of the patients."""

    measured_on: str  # for example "the training patients, out of fold"
    patients: Counts
    auc: Fraction
    auc_interval: tuple[Fraction, Fraction]


class Training(StrictRecord):
    patients: Counts
    cases: Counts
    declined_cases: Counts
    test_patients: Counts  # set aside, and not trained on
    started_from: str  # "random weights", ImageNet, or another model and its checksum
    final_model: str  # how it was made, in a sentence
    recipe: dict[str, JsonValue]


class Validation(StrictRecord):
    """The result of `evaluate --validate`. Patients who set the cut-off do not count in its performance."""

    on: date
    figure: AucFigure
    cutoff: Fraction
    sensitivity_pct: float = Field(ge=0, le=100)
    specificity_pct: float = Field(ge=0, le=100)
    unchecked_pictures: int = Field(0, ge=0)  # cases that were picture files, whose view and age are unknown
    attested_unseen: bool = False  # the model had no roster, and `--attest-unseen` was given


class Card(StrictRecord):
    format: Literal[1] = 1
    name: str = Field(pattern=NAME_PATTERN)
    task: str
    input: InputSpec
    checksum: str = ""  # SHA-256 of the weights, which `write_model` fills in
    basis: str = Field(min_length=1, max_length=600)  # what it was trained on; every report prints this
    subjects: str = Field("patients", min_length=1, max_length=60)  # what `training` and `figures` count
    caveats: tuple[str, ...] = ()  # in addition to those of the task
    credit: str = ""  # for the data and the pretrained weights
    calibration: tuple[Annotated[float, Field(gt=0)], float] = (1, 0)  # the score's logit is a × output + b
    cutoff: Fraction | None = None  # Youden's, on the out-of-fold predictions
    training: Training | None = None
    figures: tuple[AucFigure, ...] = ()
    validation: Validation | None = None

    @property
    def network(self) -> NetworkName:
        return self.input.network

    @property
    def evidence(self) -> Evidence:
        return Evidence.VALIDATED if self.validation else Evidence.RESEARCH

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        check_task(self.task, self.input)
        return self


def check_task(task: str, spec: InputSpec) -> None:
    if task not in TASKS:
        raise ValueError(f"the task must be one of {', '.join(TASKS)}")
    if spec.kind not in TASKS[task].kinds:
        raise ValueError(f"the input of {task} must be {' or '.join(TASKS[task].kinds)}")
