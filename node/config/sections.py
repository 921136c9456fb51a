"""The config file's `dicom`, `web`, `limits`, `retention` and `models` sections, and its server URLs."""

import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import quote

from pydantic import AfterValidator, Field, SecretStr, ValidationInfo, field_validator, model_validator

from analyzers.models.store import OFF, ModelError, default_model, find_model, require_usable_model
from node.config.access import OidcSettings, Role, Token, TokenSetting
from node.config.tls import ListeningTls
from node.config.values import (
    REFERENCE,
    Host,
    NonNegativeInt,
    Port,
    PositiveInt,
    Seconds,
    Secret,
    SettingError,
    Settings,
    Switch,
)
from node.errors import ConfigError

_VIEWER_EXAMPLE = "https://viewer.example.org/viewer?StudyInstanceUIDs={study_uid}"
_PLACEHOLDER = re.compile(r"\{(study_uid|accession_number)\}")


class _ListenerSettings(Settings):
    host: Host = "127.0.0.1"
    tls: ListeningTls | None = None

    @field_validator("tls", mode="before")
    @classmethod
    def _reject_empty_tls(cls, tls: object) -> object:
        if tls is None:  # a bare `tls:` must not silently mean no encryption
            raise ValueError("Give its certificate, or remove the key.")
        return tls


class DicomSettings(_ListenerSettings):
    port: Port = 11112


class WebSettings(_ListenerSettings):
    port: Port = 8080
    tokens: dict[str, TokenSetting] = Field(
        min_length=1, description='names and their tokens, such as {admin: "${PARENCHYMA_TOKEN}"}'
    )
    metrics_token: Secret | None = None
    oidc: OidcSettings | None = None
    connections: PositiveInt = 128
    session_hours: float = Field(8, gt=0, le=720, description="a number of hours over 0, up to 720")
    viewer_url: str | None = Field(None, description=f'a URL, such as "{_VIEWER_EXAMPLE}"')

    @property
    def accounts(self) -> dict[str, Token]:
        """Each name's token with its role. A bare token is an admin."""
        return {
            name: each if isinstance(each, Token) else Token(token=each, role=Role.ADMIN)
            for name, each in self.tokens.items()
        }

    @property
    def secrets(self) -> dict[str, SecretStr]:
        return {name: account.token for name, account in self.accounts.items()}

    @field_validator("viewer_url")
    @classmethod
    def _check_viewer_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/?#\\{}@]+[/?#]\S*", url, re.IGNORECASE):
            example = f"such as {_VIEWER_EXAMPLE}"
            raise ValueError(f"Give an http or https URL with a fixed host and no credentials, {example}.")
        if url and (not _PLACEHOLDER.search(url) or re.search("[{}]", _PLACEHOLDER.sub("", url))):
            raise ValueError("Put in {study_uid}, {accession_number} or both, and nothing else in braces.")
        return url

    @model_validator(mode="after")
    def _check_tokens(self) -> Self:
        secrets, key = self.secrets, ("tokens",)
        if not all(name and name.isprintable() and ":" not in name for name in secrets):
            advice = "A name cannot be empty or contain a colon, which Basic authentication forbids."
            raise SettingError(key, advice)
        if "role" in secrets:  # a wrong indent would make an admin whose token is the name of a role
            raise SettingError(key, 'A role belongs with its token: NAME: {token: "…", role: ROLE}.')
        if len(set(secrets.values())) < len(secrets):
            raise SettingError(
                key, "Give each name a token of its own, so the audit trail can tell users apart."
            )
        if self.metrics_token in secrets.values():
            raise SettingError(("metrics_token",), "It is also under tokens, and so would open every study.")
        return self


def viewer_link(template: str | None, study_uid: str, accession_number: str) -> str | None:
    """Fill in `web.viewer_url`. Return None if a value is empty, as the viewer could then open any study."""
    values = {"study_uid": study_uid, "accession_number": accession_number}
    if template is None or not all(values[name] for name in _PLACEHOLDER.findall(template)):
        return None
    return _PLACEHOLDER.sub(lambda found: quote(values[found[1]], safe=""), template)


class Limits(Settings):
    associations: PositiveInt = 16
    idle_seconds: Seconds = 60
    object_mb: PositiveInt = 2048
    reserve_mb: NonNegativeInt = 1024
    analysis_seconds: Seconds = 1800
    attempts: PositiveInt = 3
    replacements: NonNegativeInt = 3
    send_seconds: Seconds = 120


Duration = Annotated[float, Field(ge=0, le=36_500, description="a number from 0 to 36500")]


class Retention(Settings):
    """By default, files are deleted only when the disk runs low, and never a result's only copy."""

    days: Duration | None = Field(None, description="a number of days, up to 36500")
    headroom_mb: NonNegativeInt = 4096  # disk space to keep free above the reserve; 0 turns this off
    keep_hours: Duration = 24  # a younger study is kept even when the disk runs low
    held_back_days: Duration = 7
    only_copies: Switch = False


def _default_model(task: str) -> Path | None:
    try:
        return default_model(task)
    except ModelError as error:
        raise ConfigError(str(error)) from error


ModelFolder = Annotated[Path | None, Field(description=f"a model's name or folder, or {OFF}")]


class Models(Settings):
    """Each task's model. It is chosen at load time, so installing another does not affect a running node."""

    copd: ModelFolder = Field(default_factory=lambda: _default_model("copd"))
    cf_ild: ModelFolder = Field(default_factory=lambda: _default_model("cf_ild"))
    copd_ct: ModelFolder = Field(default_factory=lambda: _default_model("copd_ct"))
    emphysema_ct: ModelFolder = Field(default_factory=lambda: _default_model("emphysema_ct"))

    @field_validator("*", mode="before")
    @classmethod
    def _find_folder(cls, choice: object, info: ValidationInfo) -> Path | None:
        if not isinstance(choice, str | Path):
            raise ValueError(f"Give one model's name or folder, or {OFF}.")
        if (name := str(choice).strip()).lower() == OFF:
            return None
        try:
            return require_usable_model(find_model(name, Path(info.context or "")), str(info.field_name))
        except ModelError as error:
            raise ValueError(f"{error} For no score, write {OFF}.") from error


_LEDGER_EXAMPLE = "postgresql://USER:PASSWORD@HOST:5432/DATABASE"
_BROKER_EXAMPLE = "redis://:PASSWORD@HOST:6379/0"
# This is strict because part of a wrongly split password would be logged as the host or the database.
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
    AfterValidator(partial(_check_server_url, "postgres(ql)?", _LEDGER_EXAMPLE, ("psycopg",))),
    Field(description=f"a URL like {_LEDGER_EXAMPLE}"),
]
BrokerUrl = Annotated[
    SecretStr,
    AfterValidator(partial(_check_server_url, "rediss?", _BROKER_EXAMPLE, ("celery", "redis"))),
    Field(description=f"a URL like {_BROKER_EXAMPLE}"),
]
