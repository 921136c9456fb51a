"""The site's settings. Each description finishes the sentence "It takes …" in an error message."""

import ipaddress
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationInfo, field_validator

from analyzers.models.folder import ModelError, read_card
from analyzers.models.store import OFF, default_model, find_model, fit_for_service, known_models
from node.config_file import read_settings
from node.errors import ConfigError


def _check_ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise ValueError("An AE title has 1 to 16 ASCII characters, and no backslash.")
    return title


def _check_host(host: str) -> str:
    if not re.fullmatch(r"(?=.*[A-Za-z])[\w-]{1,63}(\.[\w-]{1,63})*\.?", host, re.ASCII):
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise ValueError("Give one IP address or host name, with no port, such as 192.0.2.7.") from None
    return host


AeTitle = Annotated[str, AfterValidator(_check_ae_title), Field(description="an AE title, such as PACS")]
Host = Annotated[str, AfterValidator(_check_host), Field(description="an IP address or a host name")]
Port = Annotated[int, Field(ge=0, le=65535, description="a port number up to 65535")]
Seconds = Annotated[float, Field(gt=0, le=604_800, description="a number of seconds over 0, up to a week")]
Count = Annotated[int, Field(ge=1, description="a whole number, 1 or more")]
Amount = Annotated[int, Field(ge=0, description="a whole number, 0 or more")]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, hide_input_in_errors=True
    )


class Dicom(Settings):
    host: Host = "127.0.0.1"
    port: Port = 11112


class Web(Settings):
    host: Host = "127.0.0.1"
    port: Port = 8080
    tokens: dict[str, Annotated[SecretStr, Field(min_length=1)]] = Field(
        min_length=1, description='names and their tokens, such as {admin: "${PARENCHYMA_TOKEN}"}'
    )


class Peer(Settings):
    ae_title: AeTitle
    host: Host
    port: int | None = Field(None, ge=1, le=65535, description="a port number from 1 to 65535")


class Limits(Settings):
    associations: Count = 16
    idle_seconds: Seconds = 60
    object_mb: Count = 2048
    reserve_mb: Amount = 1024
    analysis_seconds: Seconds = 1800
    attempts: Count = 3
    replacements: Amount = 3
    send_seconds: Seconds = 120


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
            return fit_for_service(find_model(typed, Path(info.context or "")), str(info.field_name))
        except ModelError as error:
            raise ValueError(f"{error} For no score, write {OFF}.") from error


class Config(Settings):
    ae_title: AeTitle = "PARENCHYMA"
    data_dir: Path = Field(Path("data"), validate_default=True, description="the path of a folder")
    dicom: Dicom = Dicom()
    web: Web | None = None
    quiet_seconds: float = Field(30, ge=0, le=604_800, description="a number of seconds, up to a week")
    max_wait_seconds: Seconds = 1800
    peers: dict[str, Peer] = Field(
        {}, description="named peers, such as {pacs: {ae_title: PACS, host: 192.0.2.7, port: 104}}"
    )
    send_to: tuple[str, ...] = Field((), description="a list of peers' names, such as [pacs]")
    models: Models = Field(default_factory=Models)
    research_scores: bool | tuple[str, ...] = Field(False, description="true, false or a list of model names")
    delivery: Literal["auto", "hold"] = Field("auto", description="auto or hold")
    rules: tuple[object, ...] | None = Field((), description="an empty list: []")
    workers: Count = 1
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda")
    palette: Literal["standard", "paper"] = Field("standard", description="standard or paper")
    limits: Limits = Limits()

    @field_validator("data_dir")
    @classmethod
    def _beside_the_file(cls, data_dir: Path, info: ValidationInfo) -> Path:
        expanded = os.path.expanduser(data_dir)  # noqa: PTH111  (pathlib raises for an unknown user)
        return (Path(info.context or "") / expanded).absolute()

    @field_validator("send_to")
    @classmethod
    def _peers_with_ports(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        peers = info.data.get("peers")
        for name in names if peers is not None else ():
            if name not in info.data["peers"]:
                listed = ", ".join(info.data["peers"]) or "there are none yet"
                raise ValueError(f"No peer is named {name!r}. Use a name from peers: {listed}.")
            if info.data["peers"][name].port is None:
                raise ValueError(f"Results cannot be sent to {name!r} until you give that peer a port.")
        return tuple(dict.fromkeys(names))

    @field_validator("research_scores")
    @classmethod
    def _names_of_models(
        cls, allowed: bool | tuple[str, ...], info: ValidationInfo
    ) -> bool | tuple[str, ...]:
        if isinstance(allowed, tuple) and "models" in info.data:
            chosen = [read_card(folder).name for _, folder in info.data["models"] if folder]
            names = dict.fromkeys([*chosen, *known_models()])
            if unknown := [name for name in allowed if name not in names]:
                raise ValueError(f"No model is named {unknown[0]!r}. Use these names: {', '.join(names)}.")
        return allowed

    @field_validator("rules")
    @classmethod
    def _no_rules(cls, rules: tuple[object, ...] | None) -> tuple[object, ...]:
        if rules:
            raise ValueError("Routing rules are not supported by this version. Write rules: [].")
        return ()


def load_config(path: Path | str) -> Config:
    """Read a site's YAML file, or raise `node.errors.ConfigError` with every mistake and its fix."""
    return read_settings(Path(path), Config)


def chosen_models(config: Config | None) -> Mapping[str, Path | None]:
    """Return each task's model folder, or None for no score, as `Options.models` takes them."""
    return dict(config.models if config else Models())
