"""`Config`, which holds every setting of a node, and the functions that load it from a YAML file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from analyzers.devices import DEVICE_NAMES, check_device_name
from analyzers.models.store import OFF, known_models, read_card
from analyzers.protocol import Analyzer, installed_analyzers
from analyzers.thresholds import EMPHYSEMA_HU, TRAPPING_HU, Thresholds
from node.config.alerts import AlertSettings, SyslogAddress
from node.config.file import read_settings
from node.config.peers import Peer
from node.config.rules import DeliverySettings, Rule
from node.config.sections import BrokerUrl, DicomSettings, LedgerUrl, Limits, Models, Retention, WebSettings
from node.config.values import AeTitle, Key, LocalPath, NonNegativeInt, Seconds, SettingError, did_you_mean
from node.errors import ConfigError


class Config(DeliverySettings):
    """The top level of the config file. docs/config.md describes each key."""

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
    fetch_priors_from: str | None = Field(None, description="a peer's name, such as pacs")
    models: Models = Field(default_factory=Models)
    rules: tuple[Rule, ...] = Field((), description="a list of rules, each starting with `- name:`")
    workers: NonNegativeInt = 1
    device: Annotated[str, AfterValidator(check_device_name)] = Field("auto", description=DEVICE_NAMES)
    palette: Literal["standard", "paper"] = Field("standard", description="standard or paper")
    emphysema_hu: int = Field(EMPHYSEMA_HU, description="a whole number of HU, such as -950")
    trapping_hu: int = Field(TRAPPING_HU, description="a whole number of HU, such as -856")
    limits: Limits = Limits()
    retention: Retention = Retention()
    alerts: AlertSettings | None = None
    audit_syslog: SyslogAddress | None = None

    @property
    def destinations(self) -> tuple[str, ...]:
        """The peers named in any `send_to`, at the top level or in a rule."""
        return tuple(dict.fromkeys(name for settings in (self, *self.rules) for name in settings.send_to))

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.emphysema_hu, self.trapping_hu)

    @field_validator("rules", mode="before")
    @classmethod
    def _allow_empty_rules(cls, rules: object) -> object:
        return () if rules is None else rules

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        _check_destinations(self)
        for index, rule in enumerate(self.rules):
            if any(rule.name == earlier.name for earlier in self.rules[:index]):
                raise SettingError(("rules", index, "name"), "An earlier rule has that name. Use another.")
        if self.broker and not self.ledger:
            raise SettingError(("broker",), "Remote workers need PostgreSQL. Give its URL under `ledger`.")
        if not (self.workers or self.broker):
            raise SettingError(("workers",), "Expected a whole number, 1 or more, unless there is a broker.")
        # The emphysema threshold is tried alone first, so that the error names the right key.
        for key, trapping_hu in (("emphysema_hu", TRAPPING_HU), ("trapping_hu", self.trapping_hu)):
            try:
                Thresholds(self.emphysema_hu, trapping_hu)
            except ValueError as error:
                raise SettingError((key,), str(error)) from None
        return self


def load_config(path: Path | str, analyzers: Sequence[Analyzer] | None = None) -> Config:
    """Read a config file, or raise `node.errors.ConfigError` with the line and the fix of each error.

    The rules may name any of `analyzers`, which defaults to the installed ones.
    """
    return read_settings(Path(path), Config, lambda config: _find_unknown_names(config, analyzers))


def load_config_to_serve(path: Path) -> Config:
    config = load_config(path)
    if not config.peers and not config.web:
        raise ConfigError(f"{path} has no peers and no web, so nothing can connect. Add the PACS to peers.")
    return config


def load_config_for_ledger(path: Path | str) -> Config:
    """Read the file for a command that only uses the ledger: no model, analyzer or other secret is needed."""
    unused = {"models": dict.fromkeys(Models.model_fields, OFF), "workers": 1}
    unused |= dict.fromkeys(("web", "broker", "alerts"))
    return read_settings(Path(path), Config, overrides=unused, needs_secrets=False)


def load_config_for_worker(path: Path) -> Config:
    """Read the file without the secrets of the listeners and peers, which a remote worker does not use."""
    unused: dict[str, object] = {"dicom": {}, "web": None, "alerts": None}
    config = read_settings(path, Config, overrides=unused, needs_secrets=False)
    if config.broker is None:
        raise ConfigError(f"{path} names no broker. A worker needs the node's `ledger` and `broker`.")
    return config


def load_config_for_analysis(path: Path) -> Config:
    """Read only the settings that affect a result, so that `analyze` needs none of the node's secrets."""
    unused = Config.model_fields.keys() - {"device", "palette", "models", "emphysema_hu", "trapping_hu"}
    defaults = {key: Config.model_fields[key].get_default(call_default_factory=True) for key in unused}
    return read_settings(path, Config, overrides=defaults)


def chosen_models(config: Config | None) -> Mapping[str, Path | None]:
    """Return each task's model folder, or None for no score, in the form of `Options.models`."""
    return dict(config.models if config else Models())


def merge_reloaded_config(running: Config, new: Config) -> tuple[Config, list[str]]:
    """Return `new` with the running values of the keys that need a restart, and the changed ones of those."""
    kept = _keep_running(running, new, ("data_dir", "ledger", "broker", "workers"), on_or_off="web")
    needs_restart = list(kept)
    for name in ("dicom", "web"):
        if (listener := getattr(running, name)) and (new_listener := getattr(new, name)):
            # An open socket keeps its address and its use of TLS. Its certificates can change.
            bound = _keep_running(listener, new_listener, ("host", "port"), on_or_off="tls")
            needs_restart += [f"{name}.{key}" for key in bound]
            kept[name] = new_listener.model_copy(update=bound)
    return new.model_copy(update=kept), needs_restart


def _keep_running(running: object, new: object, keys: Sequence[str], on_or_off: str) -> dict[str, Any]:
    """Return the running values of the `keys` that changed, and of `on_or_off` if it was added or removed."""
    changed = [key for key in keys if getattr(running, key) != getattr(new, key)]
    if (getattr(running, on_or_off) is None) != (getattr(new, on_or_off) is None):
        changed.append(on_or_off)
    return {key: getattr(running, key) for key in changed}


def _delivery_settings(config: Config) -> list[tuple[Key, DeliverySettings]]:
    return [((), config), *((("rules", index), rule) for index, rule in enumerate(config.rules))]


def _check_destinations(config: Config) -> None:
    for key, settings in _delivery_settings(config):
        for name in settings.send_to:
            if name not in config.peers:
                raise _unknown_name((*key, "send_to"), "peer", name, list(config.peers))
            if not config.peers[name].can_be_called:
                advice = f"Results cannot be sent to {name!r} until you give that peer a port."
                raise SettingError((*key, "send_to"), advice)
    callable_peers = [name for name, peer in config.peers.items() if peer.can_be_called]
    if (source := config.fetch_priors_from) is not None and source not in callable_peers:
        raise _unknown_name(("fetch_priors_from",), "peer with a port or a url", source, callable_peers)


def _find_unknown_names(config: Config, analyzers: Sequence[Analyzer] | None) -> Iterator[SettingError]:
    """Check the names of models and analyzers, which depend on what is installed on this machine."""
    for key, settings in _delivery_settings(config):
        if isinstance(settings.research_scores, tuple):
            known = [*(read_card(folder).name for _, folder in config.models if folder), *known_models()]
            for name in settings.research_scores:
                if name not in known:
                    yield _unknown_name((*key, "research_scores"), "model", name, known)
        if isinstance(settings, Rule) and settings.analyzers != "all":
            known = [each.name for each in (installed_analyzers() if analyzers is None else analyzers)]
            for name in settings.analyzers:
                if name not in known:
                    yield _unknown_name((*key, "analyzers"), "analyzer", name, known)


def _unknown_name(key: Key, kind: str, name: str, known: Sequence[str]) -> SettingError:
    listed = f"Use these names: {', '.join(dict.fromkeys(known))}." if known else "There are none yet."
    return SettingError(key, f"No {kind} is named {name!r}. {did_you_mean(name, known) or listed}")
