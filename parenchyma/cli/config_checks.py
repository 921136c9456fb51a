"""The checks of `parenchyma check`. Each returns a `CheckReport`, and none stores or sends anything."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import SecretStr

from analyzers.devices import NoGpuError, choose_device
from analyzers.dicom.headers import without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.studies import Study, search_paths
from analyzers.output import counted
from analyzers.protocol import installed_analyzers
from node.config import Config
from node.config.peers import DimsePeer
from node.delivery.probe import RESULT_CLASSES, probe
from node.errors import StartError, UnreachableError
from node.ledger import pairing
from node.ledger.database import Ledger
from node.routing.matching import ImageGroup, attributes_of, group_images
from node.routing.router import SEGMENTATION_NEEDS_SCAN, Route, RoutingPlan, plan_study
from parenchyma.cli.config_summary import destinations_text

MAX_UNREADABLE_LISTED = 5


class CheckReport(NamedTuple):
    lines: list[str]
    passed: bool


def check_peers(config: Config) -> CheckReport:
    """Pass if every peer that can be called answers, and every destination accepts the results."""
    with ThreadPoolExecutor(max_workers=16) as pool:  # a silent peer takes its whole timeout
        probes = pool.map(partial(probe, config), config.peers.values())
    lines, failing = ["Peers"], []
    for (name, peer), found in zip(config.peers.items(), probes, strict=True):
        lines.append(f"  {name}: {found.note}")
        has_failed = peer.can_be_called and not found.reachable
        for sop_class, accepts in found.accepts.items():
            is_optional = sop_class == RESULT_CLASSES["rejection"].name
            remark = ", which only `studies retract` needs" if is_optional else ""
            lines.append(f"    accepts {sop_class}" if accepts else f"    REFUSES {sop_class}{remark}")
            has_failed |= name in config.destinations and not (accepts or is_optional)
        if has_failed:
            failing.append(name)
    return CheckReport([*lines, f"Not ready: {', '.join(failing)}."] if failing else lines, not failing)


def check_device(config: Config) -> CheckReport:
    """Pass unless the config demands a GPU, and none works."""
    try:
        device = choose_device(config.device)
    except NoGpuError as error:
        return CheckReport([str(error)], False)
    return CheckReport([f"Studies are analysed on the {'GPU' if device.type == 'cuda' else 'CPU'}."], True)


def check_servers(config: Config) -> CheckReport:
    """Pass if PostgreSQL answers and belongs with the data directory, and any broker answers."""
    found = [_check_ledger(config), *([_check_broker(config.broker)] if config.broker else [])]
    return CheckReport([line for line, _ in found], all(passed for _, passed in found))


def _check_ledger(config: Config) -> tuple[str, bool]:
    try:
        with closing(Ledger(config.data_dir, url=config.ledger)) as ledger, ledger.translate_errors():
            with ledger.database.migrating() as connection:  # fails as `serve` would; nothing is written
                if pairing.are_both_new(connection, config.data_dir):
                    return f"{ledger.database.name} answers. `parenchyma serve` will set it up.", True
                pairing.check(connection, config.data_dir)
            return f"{ledger.database.name} answers, and belongs with {config.data_dir}.", True
    except StartError as error:
        return str(error), False


def _check_broker(url: SecretStr) -> tuple[str, bool]:
    from node.cluster import WakeupChannel  # Celery is an optional dependency

    try:
        with closing(WakeupChannel(url)) as channel:
            channel.wake_workers()
    except UnreachableError as error:
        return str(error), False
    return "The broker answers.", True


def check_rules(config: Config, paths: Sequence[Path], sender: str | None) -> CheckReport:
    """Explain how the rules treat each series of the files. Pass if any analyzer would get a study."""
    titles = [peer.ae_title for peer in config.peers.values() if isinstance(peer, DimsePeer)]
    web_peers = [name for name, peer in config.peers.items() if not isinstance(peer, DimsePeer)]
    senders = [*titles, *(config.web.tokens if config.web else ()), *web_peers]
    sender, found = sender or senders[0], search_paths(paths)
    with without_pydicom_warnings():
        studies = [_check_study(config, study, sender) for study in found.studies]
    lines = [f"Files, as if sent by {sender}", *(line for study in studies for line in study.lines)]
    lines += [f"  {why}" for why in list(found.unreadable.values())[:MAX_UNREADABLE_LISTED]]
    if (unlisted := len(found.unreadable) - MAX_UNREADABLE_LISTED) > 0:
        lines.append(f"  {counted(unlisted, 'more file')} cannot be read.")
    if not studies:
        lines.append("  The files contain no study.")
    if sender not in senders:
        lines += ["", f"No peer or web user is named {sender}, so the node would reject these files."]
    return CheckReport(lines, any(study.passed for study in studies))


def _check_study(config: Config, study: Study, sender: str) -> CheckReport:
    senders = {instance.path: sender for instance in study.instances}
    plan = plan_study(config, installed_analyzers(), study, senders)
    groups = plan.groups or group_images(study, (), installed_analyzers(), senders)
    usable = {name for group in groups if not group.is_segmentation for name in group.accepted_by}
    by_route: defaultdict[Route, list[str]] = defaultdict(list)
    for name in filter(usable.__contains__, plan.routes):
        by_route[plan.routes[name]].append(name)
    routes = [_describe_route(config, route, names) for route, names in by_route.items()]
    lines = [*_series_lines(config, study, groups, plan), *(routes or ["No analyzer gets this study."])]
    return CheckReport([f"  Study {study.uid}", *(f"    {line}" for line in lines)], bool(by_route))


def _series_lines(
    config: Config, study: Study, groups: Sequence[ImageGroup], plan: RoutingPlan
) -> Iterator[str]:
    by_series: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in study.instances:
        by_series[instance.series_uid].append(instance)
    for _, heading, uid in sorted((*_heading(instances), uid) for uid, instances in by_series.items()):
        yield heading
        parts = [group for group in groups if group.series_uid == uid]
        sentences = dict.fromkeys(sentence for part in parts for sentence in _explain(config, part, plan))
        yield from (f"  {sentence}" for sentence in sentences or ["No analyzer accepts images of this kind."])


def _heading(instances: Sequence[Instance]) -> tuple[str, str]:
    """Return a key that sorts series by number, and the series' heading."""
    first = attributes_of(instances[0].path)
    number, description = ("".join(first.values(key)[:1]) for key in ("SeriesNumber", "SeriesDescription"))
    contents = f"({instances[0].modality}, {counted(len(instances), 'image')})"
    words = ["Series", number, f'"{description}"' if description else "", contents]
    return number.zfill(12), " ".join(filter(None, words))


def _explain(config: Config, group: ImageGroup, plan: RoutingPlan) -> list[str]:
    if not config.rules:
        return ["There are no rules, so it is selected."]
    sentences = [] if group.is_segmentation else group.match.explain()
    if group.instances[0] in plan.study.excluded:
        return [*sentences, "It is never measured."]
    if group.accepted_by & plan.routes.keys() and not group.selected_by:
        return [*sentences, "The analyzers may still use it, with the rest of the study."]
    return sentences or [SEGMENTATION_NEEDS_SCAN]


def _describe_route(config: Config, route: Route, analyzers: Sequence[str]) -> str:
    rule = f', under rule "{route.rule}"' if route.rule else ""
    sent = f"{'are held for' if route.hold else 'go to'} {destinations_text(config, route)}"
    results = f"Results {sent if route.send_to else 'stay in the data directory'}."
    return f"The study goes to {', '.join(analyzers)}{rule}. {results} {route.hold_reason or ''}".rstrip()
