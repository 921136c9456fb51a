"""The link from a study to the site's viewer."""

import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import quote

from pydantic import AfterValidator, Field, SecretStr, ValidationInfo, field_validator, model_validator

from analyzers.models.store import OFF, ModelError, default_model, find_model, require_usable_model
from node.config.tls import ListeningTls
from node.config.values import (
    REFERENCE,
    Amount,
    Count,
    Host,
    Port,
    Seconds,
    Secret,
    SettingError,
    Settings,
    Switch,
)
from node.errors import ConfigError

_EXAMPLE = "https://viewer.example.org/viewer?StudyInstanceUIDs={study_uid}"
_PLACE = re.compile(r"\{(study_uid|accession_number)\}")


def _check_viewer_url(template: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#\\{}@]+[/?#]\S*", template, re.IGNORECASE):
        raise ValueError(
            f"Give an http or https URL with a fixed host and no credentials, such as {_EXAMPLE}."
        )
    if not _PLACE.search(template) or re.search("[{}]", _PLACE.sub("", template)):
        raise ValueError("Put in {study_uid}, {accession_number} or both, and nothing else in braces.")
    return template


ViewerUrl = Annotated[
    str, AfterValidator(_check_viewer_url), Field(description=f'a URL, such as "{_EXAMPLE}"')
]


def viewer_link(template: str | None, study_uid: str, accession_number: str) -> str | None:
    """A study with no accession number gets no link by one, which would open whatever the viewer chose."""
    values = {"study_uid": study_uid, "accession_number": accession_number}
    if template is None or not all(values[place] for place in _PLACE.findall(template)):
        return None
    return _PLACE.sub(lambda place: quote(values[place[1]], safe=""), template)


# MERGED: Where the node listens.


class _Listening(Settings):
    host: Host = "127.0.0.1"
    tls: ListeningTls | None = None

    @field_validator("tls", mode="before")
    @classmethod
    def _never_plain_by_mistake(cls, tls: object) -> object:
        if tls is None:
            raise ValueError("Give its certificate, or remove the key.")
        return tls


class DicomSettings(_Listening):
    port: Port = 11112


class WebSettings(_Listening):
    port: Port = 8080
    tokens: dict[str, Secret] = Field(
        min_length=1, description='names and their tokens, such as {admin: "${PARENCHYMA_TOKEN}"}'
    )
    metrics_token: Secret | None = None
    connections: Count = 128
    session_hours: float = Field(8, gt=0, le=720, description="a number of hours over 0, up to 720")
    viewer_url: ViewerUrl | None = None

    @field_validator("tokens")
    @classmethod
    def _one_name_a_token(cls, tokens: dict[str, Secret]) -> dict[str, Secret]:
        if not all(name and name.isprintable() and ":" not in name for name in tokens):
            raise ValueError("A name cannot be empty or hold a colon, where Basic credentials end it.")
        if len(set(tokens.values())) < len(tokens):
            raise ValueError(
                "Give each name a token of its own, so that the audit trail can tell them apart."
            )
        return tokens

    @model_validator(mode="after")
    def _metrics_token_opens_no_more(self) -> Self:
        if self.metrics_token in self.tokens.values():
            raise SettingError(("metrics_token",), "It is also under tokens, and so would open every study.")
        return self


# MERGED: What the node refuses, gives up on, and lets go of.


Age = Annotated[float, Field(ge=0, le=36_500, description="a number from 0 to 36500")]


class Limits(Settings):
    associations: Count = 16
    idle_seconds: Seconds = 60
    object_mb: Count = 2048
    reserve_mb: Amount = 1024
    analysis_seconds: Seconds = 1800
    attempts: Count = 3
    replacements: Amount = 3
    send_seconds: Seconds = 120


class Retention(Settings):
    """By default nothing goes while there is room, and a result that is only here never goes."""

    days: Age | None = Field(None, description="a number of days, up to 36500")
    headroom_mb: Amount = 4096  # to keep free above the reserve; 0 frees nothing for space
    keep_hours: Age = 24  # however short space is
    held_back_days: Age = 7
    only_copies: Switch = False


# MERGED: Which model scores each task.


def _default_model(task: str) -> Path | None:
    try:
        return default_model(task)
    except ModelError as error:
        raise ConfigError(str(error)) from error


Choice = Annotated[Path | None, Field(description=f"a model's name or folder, or {OFF}")]


class Models(Settings):
    """Each task's model. They are settled here, so one that is installed later changes no running node."""

    copd: Choice = Field(default_factory=lambda: _default_model("copd"))
    cf_ild: Choice = Field(default_factory=lambda: _default_model("cf_ild"))
    copd_ct: Choice = Field(default_factory=lambda: _default_model("copd_ct"))
    emphysema_ct: Choice = Field(default_factory=lambda: _default_model("emphysema_ct"))

    @field_validator("*", mode="before")
    @classmethod
    def _found(cls, choice: object, info: ValidationInfo) -> Path | None:
        if not isinstance(choice, str | Path):
            raise ValueError(f"Give one model's name or folder, or {OFF}.")
        if (typed := str(choice).strip()).lower() == OFF:
            return None
        try:
            return require_usable_model(find_model(typed, Path(info.context or "")), str(info.field_name))
        except ModelError as error:
            raise ValueError(f"{error} For no score, write {OFF}.") from error


# MERGED: The servers that a node may use: PostgreSQL for its ledger, and Redis to wake workers.


_LEDGER = "postgresql://USER:PASSWORD@HOST:5432/DATABASE"
_BROKER = "redis://:PASSWORD@HOST:6379/0"
# Strict, since part of a password that was split wrongly would be logged as the host or the database.
_AFTER_SCHEME = r"://([^@/?#\s]*@)?(\[[0-9a-fA-F:.]+\]|[\w.-]*)(:\d{1,5})?(/[\w.-]*)?(\?[^@#\s]*)?"


def _check_server_url(schemes: str, example: str, packages: tuple[str, ...], url: SecretStr) -> SecretStr:
    if REFERENCE.search(text := url.get_secret_value()):
        raise ValueError("Its secret cannot be read here. Run this as the node's user, with its environment.")
    if not re.fullmatch(schemes + _AFTER_SCHEME, text):
        raise ValueError(f"Give a URL like {example}. In a password, write @ / ? # % as %40 %2F %3F %23 %25.")
    if missing := [package for package in packages if not find_spec(package)]:
        raise ValueError(f"It needs {' and '.join(missing)}. Install the extra: pip install '.[cluster]'")
    return url


LedgerUrl = Annotated[
    SecretStr,
    AfterValidator(partial(_check_server_url, "postgres(ql)?", _LEDGER, ("psycopg",))),
    Field(description=f"a URL like {_LEDGER}"),
]
BrokerUrl = Annotated[
    SecretStr,
    AfterValidator(partial(_check_server_url, "rediss?", _BROKER, ("celery", "redis"))),
    Field(description=f"a URL like {_BROKER}"),
]
