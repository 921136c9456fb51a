"""The site's settings."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from analyzers.models.store import OFF, known_models, read_card
from analyzers.protocol import Analyzer, installed_analyzers
from analyzers.thresholds import EMPHYSEMA_HU, TRAPPING_HU, Thresholds
from node.config.file import read_settings
from node.config.peers import Peer
from node.config.rules import DeliverySettings, Rule
from node.config.sections import BrokerUrl, DicomSettings, LedgerUrl, Limits, Models, Retention, WebSettings
from node.config.values import AeTitle, Amount, Key, LocalPath, Seconds, SettingError, no_such
from node.errors import ConfigError


class Config(DeliverySettings):
    ae_title: AeTitle = "PARENCHYMA"
    data_dir: LocalPath = Field(Path("data"), validate_default=True, description="the path of a folder")
    ledger: LedgerUrl | None = None
    broker: BrokerUrl | None = None
    dicom: DicomSettings = DicomSettings()
    web: WebSettings | None = None
    quiet_seconds: float = Field(30, ge=0, le=604_800, description="a number of seconds, up to a week")
    max_wait_seconds: Seconds = 1800
    peers: dict[str, Peer] = Field(
        {}, description="named peers, such as {pacs: {ae_title: PACS, host: 192.0.2.7, port: 104}}"
    )
    models: Models = Field(default_factory=Models)
    rules: tuple[Rule, ...] = Field((), description="a list of rules, each begun with `- name:`")
    workers: Amount = 1
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda")
    palette: Literal["standard", "paper"] = Field("standard", description="standard or paper")
    emphysema_hu: int = Field(EMPHYSEMA_HU, description="a whole number of HU, such as -950")
    trapping_hu: int = Field(TRAPPING_HU, description="a whole number of HU, such as -856")
    limits: Limits = Limits()
    retention: Retention = Retention()

    @property
    def destinations(self) -> tuple[str, ...]:
        """Every peer that some `send_to` names."""
        return tuple(dict.fromkeys(name for _, handling in _handlings(self) for name in handling.send_to))

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.emphysema_hu, self.trapping_hu)

    @field_validator("rules", mode="before")
    @classmethod
    def _empty_is_none(cls, rules: object) -> object:
        return () if rules is None else rules

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        checks = _wrong_destinations, _repeated_rule_names, _half_a_cluster, _wrong_thresholds
        if mistakes := [mistake for check in checks for mistake in check(self)]:
            raise mistakes[0]
        return self


def load_config(path: Path | str, analyzers: Sequence[Analyzer] | None = None) -> Config:
    """Read a site's YAML file, or raise `node.errors.ConfigError` with every mistake and its fix.

    Its rules may name the installed analyzers, or those given in their place.
    """
    return read_settings(
        Path(path), Config, lambda config: [*_unknown_models(config), *_unknown_analyzers(config, analyzers)]
    )


def load_config_to_serve(path: Path) -> Config:
    config = load_config(path)
    if not config.peers and not config.web:
        raise ConfigError(f"{path} has no peers and no web, so nothing could call. Add the PACS under peers.")
    return config


def load_config_for_ledger(path: Path | str) -> Config:
    """Read the file for a command that only uses the ledger: no model, analyzer or other secret is needed."""
    unused = {"models": dict.fromkeys(Models.model_fields, OFF), "web": None, "broker": None, "workers": 1}
    return read_settings(Path(path), Config, instead=unused, needs_secrets=False)


def load_config_for_worker(path: Path) -> Config:
    """A worker listens on no port and calls no peer, so it needs none of their secrets."""
    config = read_settings(path, Config, instead={"dicom": {}, "web": None}, needs_secrets=False)
    if config.broker is None:
        raise ConfigError(
            f"{path} names no broker. A worker needs `ledger` and `broker`, as `serve` has them."
        )
    return config


def load_config_for_analysis(path: Path) -> Config:
    """Read only what shapes a result: a researcher has none of the node's secrets."""
    keys = Config.model_fields.keys() - {"device", "palette", "models", "emphysema_hu", "trapping_hu"}
    unread = {key: Config.model_fields[key].get_default(call_default_factory=True) for key in keys}
    return read_settings(path, Config, instead=unread)


def chosen_models(config: Config | None) -> Mapping[str, Path | None]:
    """Return each task's model folder, or None for no score, as `Options.models` takes them."""
    return dict(config.models if config else Models())


def _handlings(config: Config) -> list[tuple[Key, DeliverySettings]]:
    return [((), config), *((("rules", index), rule) for index, rule in enumerate(config.rules))]


def _wrong_destinations(config: Config) -> Iterator[SettingError]:
    for key, handling in _handlings(config):
        for name in handling.send_to:
            if name not in config.peers:
                yield SettingError((*key, "send_to"), no_such("peer", name, config.peers))
            elif not config.peers[name].can_be_called:
                advice = f"Results cannot be sent to {name!r} until you give that peer a port."
                yield SettingError((*key, "send_to"), advice)


def _repeated_rule_names(config: Config) -> Iterator[SettingError]:
    names = [rule.name for rule in config.rules]
    for index, name in enumerate(names):
        if name in names[:index]:
            yield SettingError(("rules", index, "name"), "An earlier rule has that name. Give each its own.")


def _half_a_cluster(config: Config) -> Iterator[SettingError]:
    if config.broker and not config.ledger:
        yield SettingError(("broker",), "Remote workers need PostgreSQL. Give its URL under `ledger`.")
    if not (config.workers or config.broker):
        yield SettingError(("workers",), "It takes a whole number, 1 or more, unless there is a broker.")


def _wrong_thresholds(config: Config) -> Iterator[SettingError]:
    """Try the emphysema threshold alone first, so that the error names the right key."""
    for key, trapping_hu in (("emphysema_hu", TRAPPING_HU), ("trapping_hu", config.trapping_hu)):
        try:
            Thresholds(config.emphysema_hu, trapping_hu)
        except ValueError as error:
            yield SettingError((key,), str(error))


def _unknown_models(config: Config) -> Iterator[SettingError]:
    for key, handling in _handlings(config):
        if isinstance(handling.research_scores, tuple):
            chosen = [read_card(folder).name for _, folder in config.models if folder]
            known = dict.fromkeys([*chosen, *known_models()])
            for name in handling.research_scores:
                if name not in known:
                    yield SettingError((*key, "research_scores"), no_such("model", name, known))


def _unknown_analyzers(config: Config, analyzers: Sequence[Analyzer] | None) -> Iterator[SettingError]:
    for index, rule in enumerate(config.rules):
        known = [each.name for each in (installed_analyzers() if analyzers is None else analyzers)]
        for name in () if rule.analyzers == "all" else rule.analyzers:
            if name not in known:
                yield SettingError(("rules", index, "analyzers"), no_such("analyzer", name, known))


# MERGED: Which settings a running node can take up.


Listener = TypeVar("Listener", DicomSettings, WebSettings)


def merge_reloaded_config(running: Config, new: Config) -> tuple[Config, list[str]]:
    """Return the config to go on with, and the keys that keep their running values."""
    kept = _changed(running, new, "data_dir", "ledger", "broker", "workers")
    if (running.web is None) != (new.web is None):
        kept["web"] = running.web
    waiting = list(kept)
    kept["dicom"] = _still_bound("dicom", running.dicom, new.dicom, waiting)
    if running.web and new.web:
        kept["web"] = _still_bound("web", running.web, new.web, waiting)
    return new.model_copy(update=kept), waiting


def _still_bound(name: str, running: Listener, new: Listener, waiting: list[str]) -> Listener:
    """An open socket keeps its address, and speaks TLS or does not. Its certificates may change."""
    kept = _changed(running, new, "host", "port")
    if (running.tls is None) != (new.tls is None):
        kept["tls"] = running.tls
    waiting += [f"{name}.{key}" for key in kept]
    return new.model_copy(update=kept)


def _changed(running: object, new: object, *keys: str) -> dict[str, Any]:
    return {key: getattr(running, key) for key in keys if getattr(running, key) != getattr(new, key)}
