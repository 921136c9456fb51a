"""A recipe is the settings of a training run, read from TOML. The built-in ones are in `recipes/`."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from analyzers.models.card import Fraction, InputSpec, StrictRecord, check_task
from analyzers.models.store import describe_field_errors

RECIPES = Path(__file__).with_name("recipes")
_HUB_ADDRESS = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")
# These describe the base's own data.
_NOT_INHERITED = ("only", "balance_within", "public_data", "basis", "subjects", "caveats", "credit")


class TrainingError(Exception):
    """A model cannot be trained from this recipe, on these cases or in this folder."""


class Augmentation(StrictRecord):
    """The largest random change, in either direction, that is made to a training input."""

    rotation_deg: float = Field(0, ge=0, le=180)  # in the plane of a picture, or of an axial slice
    zoom: float = Field(0, ge=0, le=0.5)
    shift: float = Field(0, ge=0, le=0.5)  # as a fraction of the size
    flip: bool = False  # left and right
    contrast: float = Field(0, ge=0, le=0.9)
    sharpness: Fraction = 0  # of a radiograph
    resampling: bool = False  # of a radiograph: resize it, compress it as JPEG, and resize it back


class Stage(StrictRecord):
    trains: str = "all"  # or "head", or a layer's name: that layer and all after it
    steps: int | None = Field(None, ge=1)
    epochs: int | None = Field(None, ge=1)
    learning_rate: float = Field(gt=0)
    schedule: Literal["constant", "cosine", "plateau"] = "constant"

    def steps_for(self, steps_per_epoch: int) -> int:
        return self.steps or (self.epochs or 1) * steps_per_epoch

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("a stage must give either steps or epochs")
        return self


class Recipe(StrictRecord):
    task: str
    input: InputSpec
    stages: tuple[Stage, ...] = Field(min_length=1)
    batch_size: int = Field(ge=2)
    optimizer: Literal["adam", "sgd"] = "adam"
    l2: float = Field(0, ge=0)
    loss: Literal["cross_entropy", "focal"] = "cross_entropy"
    augmentation: Augmentation = Augmentation()
    balance: bool = False  # draw both classes equally often
    balance_within: tuple[
        str, ...
    ] = ()  # confounding columns: balance the classes within each of their groups
    only: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # column: the values whose rows are used
    imagenet: bool = False  # start from ImageNet weights
    backbone: str | None = None  # a DINOv2 encoder: OWNER/NAME[@REVISION] on Hugging Face, or a folder
    frozen: bool = False  # compute the encoder's features once, for each case and one augmented copy
    consistency: float = Field(0, ge=0)  # the weight, in the loss, of the variance of those two's logits
    renew: str | None = None  # this layer and all later ones start from random weights, even if pretrained
    bfloat16: bool = False  # mixed precision, for training only
    folds: int = Field(5, ge=2)
    test_share: float = Field(0.2, ge=0, le=0.9)  # of the patients
    final_model: Literal["refit", "average"] = "refit"
    calibrate: bool = False  # apply Platt scaling, fitted on the out-of-fold predictions
    half_precision: bool = False  # of the weights on disk
    public_data: bool = False  # leave patient IDs out of the roster, as they could match a site's own
    seed: int = Field(0, ge=0, lt=2**32)
    basis: str = Field("", max_length=600)  # for the card, in place of the counts of patients
    subjects: str = Field("patients", min_length=1, max_length=60)  # what the card calls them
    caveats: tuple[str, ...] = ()
    credit: str = ""

    @property
    def backbone_name(self) -> str | None:
        """What a card calls the backbone. It leaves out a folder's path, which may name a person."""
        return (
            Path(self.backbone).name if self.backbone and Path(self.backbone).is_absolute() else self.backbone
        )

    def with_steps(self, steps: int) -> Self:
        """Return a copy in which each stage takes this many steps."""
        stages = tuple(stage.model_copy(update={"steps": steps, "epochs": None}) for stage in self.stages)
        return self.model_copy(update={"stages": stages})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        check_task(self.task, self.input)
        for_radiographs = (
            self.imagenet,
            self.backbone,
            self.augmentation.sharpness,
            self.augmentation.resampling,
        )
        if self.input.kind != "radiograph" and any(for_radiographs):
            raise ValueError("imagenet, backbone, sharpness and resampling are for radiographs")
        if not self.frozen and (self.backbone or self.consistency):
            raise ValueError("backbone and consistency need frozen = true")
        if self.frozen and {self.renew or "head", *(stage.trains for stage in self.stages)} != {"head"}:
            raise ValueError(
                'with frozen = true, only the head can be trained or renewed: write trains = "head"'
            )
        if self.balance_within and not self.balance:
            raise ValueError("balance_within needs balance = true")
        return self


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def read_recipe(source: str | Path, **changes: Any) -> Recipe:
    """Read a built-in recipe or a TOML file. Settings that it leaves out come from its `base`, if any."""
    try:
        return Recipe.model_validate(_merged(_read_settings(source), changes))
    except ValidationError as error:
        raise TrainingError(f"The recipe {source} cannot be used. {describe_field_errors(error)}") from error


def _read_settings(source: str | Path) -> dict[str, Any]:
    names = built_in_recipes()
    path = RECIPES / f"{source}.toml" if source in names else Path(source)
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        message = f"There is no recipe {source}. Give a TOML file, or one of {', '.join(names)}."
        raise TrainingError(message) from error
    except ValueError as error:
        raise TrainingError(f"{path} is not valid TOML: {error}.") from error
    if isinstance(backbone := settings.get("backbone"), str):
        folder = path.parent / os.path.expanduser(backbone)  # noqa: PTH111  (never raises)
        if os.path.isdir(folder) or not _HUB_ADDRESS.fullmatch(backbone):  # noqa: PTH112  (never raises)
            settings["backbone"] = str(folder.absolute())
    if (base := settings.pop("base", None)) is None:
        return settings
    if base not in names:
        raise TrainingError(f"The base in {path} must be one of {', '.join(names)}.")
    inherited = {key: value for key, value in _read_settings(base).items() if key not in _NOT_INHERITED}
    return _merged(inherited, settings)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    tables = [key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)]
    return base | changes | {key: base[key] | changes[key] for key in tables}
