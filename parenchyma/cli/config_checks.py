"""What `check` says of each peer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from pydantic import SecretStr

from analyzers.dicom.headers import without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.studies import Study, search_paths
from analyzers.protocol import Analyzer
from node.config import Config
from node.config.peers import DimsePeer
from node.delivery.probe import RESULT_CLASSES, Probe, probe
from node.errors import StartError, UnreachableError
from node.ledger import pairing
from node.ledger.database import Ledger
from node.routing.matching import ImageGroup, attributes_of, subjects_of
from node.routing.router import ONLY_WITH_ITS_SCAN, Route, RoutingPlan, plan_study
from node.wording import counted
from parenchyma.cli.config_summary import destinations_text

_FOR_RETRACTIONS = RESULT_CLASSES["rejection"].name  # no result needs it


def check_peers(config: Config) -> tuple[list[str], bool]:
    """Return the lines to print, and whether every peer is fit for its part."""
    with ThreadPoolExecutor(max_workers=16) as pool:  # a silent peer takes its whole timeout
        probes = dict(zip(config.peers, pool.map(partial(probe, config), config.peers.values()), strict=True))
    failing = [name for name, found in probes.items() if _fails(config, name, found)]
    lines = [line for name, found in probes.items() for line in _lines(name, found)]
    return ["Peers", *lines, *([f"Not ready: {', '.join(failing)}."] if failing else [])], not failing


def _fails(config: Config, name: str, found: Probe) -> bool:
    if not found.reachable:
        return config.peers[name].can_be_called
    refused = {class_name for class_name, accepts in found.accepts.items() if not accepts}
    return name in config.destinations and bool(refused - {_FOR_RETRACTIONS})


def _lines(name: str, found: Probe) -> Iterator[str]:
    yield f"  {name}: {found.note}"
    for class_name, accepts in found.accepts.items():
        remark = ", which only `studies retract` needs" if class_name == _FOR_RETRACTIONS else ""
        yield f"    accepts {class_name}" if accepts else f"    REFUSES {class_name}{remark}"


# MERGED: For `parenchyma check`: whether PostgreSQL and Redis answer. Nothing is created.


def check_servers(config: Config) -> tuple[list[str], bool]:
    """Return a line for each, and whether all is well."""
    found = [_check_ledger(config), *([_check_broker(config.broker)] if config.broker else [])]
    return [line for line, _ in found], all(is_well for _, is_well in found)


def _check_ledger(config: Config) -> tuple[str, bool]:
    try:
        with closing(Ledger(config.data_dir, url=config.ledger)) as ledger, ledger.translate_errors():
            ledger.database.prepare()
            with ledger.read() as transaction:
                if pairing.are_both_new(transaction.connection(), config.data_dir):
                    return f"{ledger.database.name} answers. `parenchyma serve` will set it up.", True
                pairing.check(transaction.connection(), config.data_dir)
            return f"{ledger.database.name} answers, and belongs with {config.data_dir}.", True
    except StartError as error:
        return str(error), False


def _check_broker(url: SecretStr) -> tuple[str, bool]:
    from node.cluster import WakeupChannel  # Celery is an extra

    try:
        with closing(WakeupChannel(url)) as bell:
            bell.ring()
    except UnreachableError as error:
        return str(error), False
    return "The broker answers.", True


# MERGED: What `check` says of files: which rule takes each series, and why.


MAX_UNREADABLE = 5  # that are named


def first_caller(config: Config) -> str:
    titles = [peer.ae_title for peer in config.peers.values() if isinstance(peer, DimsePeer)]
    return next(iter([*titles, *(config.web.tokens if config.web else ()), *config.peers]))


def try_rules(
    config: Config, analyzers: Sequence[Analyzer], paths: Sequence[Path], sender: str
) -> tuple[list[str], bool]:
    """Return the lines to print, and whether any analyzer would get any study."""
    found = search_paths(paths)
    lines, is_taken = [f"Files, as if sent by {sender}"], False
    for study in found.studies:
        with without_pydicom_warnings():
            study_lines, runs = _try_study(config, analyzers, study, sender)
        lines += study_lines
        is_taken |= runs
    lines += [f"  {why}" for why in list(found.unreadable.values())[:MAX_UNREADABLE]]
    if len(found.unreadable) > MAX_UNREADABLE:
        lines.append(f"  {counted(len(found.unreadable) - MAX_UNREADABLE, 'more file')} cannot be read.")
    return lines + ([] if found.studies else ["  They hold no study."]), is_taken


def _try_study(
    config: Config, analyzers: Sequence[Analyzer], study: Study, sender: str
) -> tuple[list[str], bool]:
    senders = {instance.path: sender for instance in study.instances}
    planned = plan_study(config, analyzers, study, senders)
    subjects = planned.subjects or subjects_of(study, (), analyzers, senders)
    usable = {name for subject in subjects if not subject.is_companion for name in subject.accepted_by}
    by_route: defaultdict[Route, list[str]] = defaultdict(list)
    for name in filter(usable.__contains__, planned.routes):
        by_route[planned.routes[name]].append(name)
    outcome = [_outcome(config, route, names) for route, names in by_route.items()]
    lines = [*_series_lines(config, study, subjects, planned), *(outcome or ["No analyzer gets this study."])]
    return [f"  Study {study.uid}", *(f"    {line}" for line in lines)], bool(by_route)


def _series_lines(
    config: Config, study: Study, subjects: Sequence[ImageGroup], planned: RoutingPlan
) -> Iterator[str]:
    by_series: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in study.instances:
        by_series[instance.series_uid].append(instance)
    for _, label, uid in sorted((*_label(instances), uid) for uid, instances in by_series.items()):
        yield label
        parts = [subject for subject in subjects if subject.series_uid == uid]
        said = dict.fromkeys(sentence for part in parts for sentence in _verdict(config, part, planned))
        yield from (f"  {sentence}" for sentence in said or ["No analyzer takes images of this kind."])


def _label(instances: Sequence[Instance]) -> tuple[str, str]:
    """Return a key that sorts series by number, and the series' line."""
    first = attributes_of(instances[0].path, "")
    number, description = ("".join(first.values(key)[:1]) for key in ("SeriesNumber", "SeriesDescription"))
    contents = f"({instances[0].modality}, {counted(len(instances), 'image')})"
    words = ["Series", number, f'"{description}"' if description else "", contents]
    return number.zfill(12), " ".join(filter(None, words))


def _verdict(config: Config, subject: ImageGroup, planned: RoutingPlan) -> list[str]:
    if not config.rules:
        return ["There are no rules, so it is taken."]
    said = [] if subject.is_companion else subject.judgement.sentences()
    if subject.instances[0] in planned.study.excluded:
        return [*said, "It is never measured."]
    if subject.accepted_by & planned.routes.keys() and not subject.taker:
        return [*said, "The analyzers may still use it, with the rest of the study."]
    return said or [ONLY_WITH_ITS_SCAN]


def _outcome(config: Config, route: Route, analyzers: Sequence[str]) -> str:
    under = f', under rule "{route.rule}"' if route.rule else ""
    if not route.send_to:
        fate = "Results stay in the data directory."
    else:
        fate = f"Results {'are held for' if route.hold else 'go to'} {destinations_text(config, route)}."
    return f"It goes to {', '.join(analyzers)}{under}. {fate} {route.hold_reason or ''}".rstrip()
