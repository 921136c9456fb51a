"""How a model is trained, as data. The papers' recipes are the TOML files in `recipes`."""

import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from analyzers.models.card import InputSpec, Share, StrictRecord, check_task
from analyzers.models.store import describe_field_errors

RECIPES = Path(__file__).with_name("recipes")
_OF_ITS_DATA = ("public_data", "basis", "caveats", "credit")  # untrue of other cases, so never inherited


class TrainingError(Exception):
    """A model cannot be trained from this recipe, on these cases or in this folder."""


class Augmentation(StrictRecord):
    """The most that a training input is changed by, either way."""

    rotation_deg: float = Field(0, ge=0, le=180)  # in the plane of a picture, or of an axial slice
    zoom: float = Field(0, ge=0, le=0.5)
    shift: float = Field(0, ge=0, le=0.5)  # as a share of the size
    flip: bool = False  # left and right
    contrast: float = Field(0, ge=0, le=0.9)
    sharpness: Share = 0  # of a radiograph


class Stage(StrictRecord):
    trains: str = "all"  # or "head", or a layer's name: that layer and all after it
    steps: int | None = Field(None, ge=1)
    epochs: int | None = Field(None, ge=1)
    learning_rate: float = Field(gt=0)
    schedule: Literal["constant", "cosine", "plateau"] = "constant"

    def steps_for(self, steps_per_epoch: int) -> int:
        return self.steps or (self.epochs or 1) * steps_per_epoch

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("a stage gives either steps or epochs")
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
    balance_within: tuple[str, ...] = ()  # columns that leak the label: the classes are even in each group
    only: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # column: the values whose rows are used
    imagenet: bool = False  # start from those weights
    renew: str | None = None  # a layer: it and all after it start from random weights all the same
    bfloat16: bool = False  # for training; scores always come from float32
    folds: int = Field(5, ge=2)
    test_share: float = Field(0.2, ge=0, le=0.9)  # of the patients
    final_model: Literal["refit", "average"] = "refit"
    calibrate: bool = False  # spread the scores as the out-of-fold predictions warrant
    half_precision: bool = False  # of the weights on disk
    public_data: bool = False  # its patient numbers mean nothing at a site, so the roster knows only files
    seed: int = Field(0, ge=0, lt=2**32)
    basis: str = Field("", max_length=600)  # for the card, in place of the counts of patients
    caveats: tuple[str, ...] = ()
    credit: str = ""

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        check_task(self.task, self.input)
        if self.input.kind != "radiograph" and (self.imagenet or self.augmentation.sharpness):
            raise ValueError("imagenet and sharpness are for radiographs")
        if self.balance_within and not self.balance:
            raise ValueError("balance_within needs balance = true")
        return self


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def read_recipe(source: str | Path, **changes: Any) -> Recipe:
    """Read a built-in recipe or a TOML file. One that names a `base` gives only what differs from it."""
    try:
        return Recipe.model_validate(_merged(_settings(source), changes))
    except ValidationError as error:
        raise TrainingError(f"The recipe {source} cannot be used. {describe_field_errors(error)}") from error


def _settings(source: str | Path) -> dict[str, Any]:
    names = built_in_recipes()
    path = RECIPES / f"{source}.toml" if source in names else Path(source)
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise TrainingError(
            f"There is no recipe {source}. Give a TOML file or {', '.join(names)}."
        ) from error
    except ValueError as error:
        raise TrainingError(f"{path} is not valid TOML: {error}.") from error
    if (base := settings.pop("base", None)) is None:
        return settings
    if base not in names:
        raise TrainingError(f"The base in {path} must be one of {', '.join(names)}.")
    inherited = {key: value for key, value in _settings(base).items() if key not in _OF_ITS_DATA}
    return _merged(inherited, settings)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    tables = [key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)]
    return base | changes | {key: base[key] | changes[key] for key in tables}
