"""The demo: a small PACS sends a phantom to a real node, and receives the results."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from pydicom import Dataset, dcmread
from pynetdicom import AE, AllStoragePresentationContexts, evt
from rich.console import Console
from rich.table import Table

from analyzers.ct import measures
from analyzers.ct.segments import LOBES
from analyzers.dicom.instances import read_instance
from analyzers.geometry import Triple
from analyzers.models.store import OFF, STARTERS
from analyzers.models.tasks import TASKS
from analyzers.phantom.files import write_radiograph, write_study
from analyzers.results import Measure
from node.config import Config
from node.config.peers import DimsePeer
from node.config.sections import DicomSettings, Limits, Models
from node.dicom_status import SendStatus
from node.dimse.client import DimseSender
from node.errors import StartError
from node.ledger.reports import StudyReport
from node.lifecycle import StudyState
from node.monitoring import log_to_stderr
from node.service import Node
from parenchyma.display import SIDES, figures_table, print_line, spinner

LOOPBACK, PACS = "127.0.0.1", "DEMO_PACS"
PHANTOM_SPACING_MM = (1.8, 1.4, 1.4)

Figures = Mapping[str, Mapping[str, float]]


def run_demo(out: Path, spacing_zyx_mm: Triple = PHANTOM_SPACING_MM) -> bool:
    """Return whether both studies were analysed and sent back."""
    log_to_stderr(logging.WARNING)
    scans = _without_earlier_demo(out / "scans")
    with (
        TemporaryDirectory() as data_dir,
        _pacs(_without_earlier_demo(out / "results")) as pacs,
        Node(_config(data_dir, pacs), warm_up=True) as node,
    ):
        with _step("Making a chest phantom, on inspiration and on expiration"):
            from analyzers.phantom.pair import PhantomSpec, make_pair  # imports torch while the worker starts

            phantom = make_pair(PhantomSpec(spacing_zyx_mm))
        with _step(f"Sending its radiograph and its CT by C-STORE to a node on {LOOPBACK}:{node.port}"):
            picture = write_radiograph(phantom, scans).replace(scans / "demo-radiograph.dcm")
            radiograph = _send([picture], node)
            ct = _send(write_study(phantom, scans), node)
        with _step("Waiting for the node to analyse both studies and send its results back"):
            reports = node.wait(ct), node.wait(radiograph)
    return _show_results(*reports, phantom.truth, out)


@contextmanager
def _step(title: str) -> Iterator[None]:
    with spinner(title):
        yield
    print_line(f"{title}: done.", "dim")


def _without_earlier_demo(folder: Path) -> Path:
    """Create the folder, or delete only the demo's own files from it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("demo-*.dcm"):
            path.unlink()
    except OSError as error:
        raise StartError(f"{folder} cannot be written ({error.strerror}). Choose another --out.") from error
    return folder


@contextmanager
def _pacs(folder: Path) -> Iterator[DimsePeer]:
    """Run a storage SCP that saves what it receives."""
    numbers = count(1)

    def store(event: evt.Event) -> int:
        name = f"demo-{next(numbers):03}-{event.dataset.Modality}.dcm"
        (folder / name).write_bytes(event.encoded_dataset())
        return 0

    entity = AE(PACS)
    entity.supported_contexts, entity.maximum_pdu_size = AllStoragePresentationContexts, 2**20
    server = entity.start_server((LOOPBACK, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, store)])
    assert server is not None
    try:
        yield DimsePeer(ae_title=PACS, host=LOOPBACK, port=server.server_address[1])
    finally:
        entity.shutdown()


def _config(data_dir: str, pacs: DimsePeer) -> Config:
    return Config(
        data_dir=Path(data_dir),
        dicom=DicomSettings(host=LOOPBACK, port=0),
        peers={"pacs": pacs},
        send_to=("pacs",),
        models=Models.model_validate({task: OFF for task in TASKS if not (STARTERS / task).is_dir()}),
        research_scores=True,
        limits=Limits(reserve_mb=0),
    )


def _send(paths: Sequence[Path], node: Node) -> str:
    """Send one study, have it analysed at once, and return its UID."""
    first = read_instance(paths[0])
    peer = DimsePeer(ae_title=node.site.config.ae_title, host=LOOPBACK, port=node.port)
    sender = DimseSender(PACS, peer, node.site.config.limits.send_seconds)
    with sender.connected([first.sop_class_uid]):
        for path in paths:
            outcome = sender.store(first.sop_class_uid, read_instance(path).sop_instance_uid, path)
            if outcome.status is not SendStatus.STORED:
                raise StartError(f"The node did not store the phantom. {outcome.note}")
    node.settle(first.study_uid)
    return first.study_uid


def _show_results(ct: StudyReport, radiograph: StudyReport, planted: Figures, out: Path) -> bool:
    for report in (ct, radiograph):
        if report.state is not StudyState.DONE:
            print_line(f"The study {report.description!r} ended as {report.state}. {report.reason}", "red")
            return False
    objects = sorted((out / "results").glob("demo-*.dcm"))
    pages = [found for found in map(dcmread, objects) if found.get("BurnedInAnnotation") == "YES"]
    print_line("")
    print_line("The CT pair", "bold")
    found = ct.results[-1].measurements
    Console().print(_comparison_table(found, planted), _lobe_table(found, planted))
    print_line(
        f"  Report: {_save_as_png(min(pages, key=lambda page: page.SeriesNumber), out / 'report.png')}"
    )
    _show_scores(ct, pages, out)
    print_line("The radiograph", "bold")
    _show_scores(radiograph, pages, out)
    print_line(
        f"The phantom is in {out / 'scans'}, and its {len(objects)} result objects in {out / 'results'}."
    )
    return True


def _show_scores(study: StudyReport, pages: Sequence[Dataset], out: Path) -> None:
    for score in study.results[-1].scores:
        print_line(score["summary"], "yellow", indent=2)
        page = next(page for page in pages if score["checksum"] in page.get("ImageComments", ""))
        print_line(f"  Grad-CAM: {_save_as_png(page, out / (score['task'] + '-grad-cam.png'))}")
    print_line("")


def _save_as_png(page: Dataset, path: Path) -> Path:
    Image.fromarray(page.pixel_array).save(path, compress_level=3)
    return path


def _comparison_table(found: Figures, planted: Figures) -> Table:
    table = figures_table("Found (planted)", SIDES.values())
    for measure in measures.REPORT_ORDER:
        if measure.key in planted["whole_lung"]:
            table.add_row(measure.label, *(_cell(measure, found[side], planted[side]) for side in SIDES))
    return table


def _lobe_table(found: Figures, planted: Figures) -> Table:
    shown = (measures.FSAD, measures.EMPHYSEMA, measures.INSPIRATORY_VOLUME)
    table = figures_table("By lobe", [measure.label for measure in shown])
    for lobe in (each for each in LOBES if each.key in found):
        table.add_row(lobe.label, *(_cell(measure, found[lobe.key], planted[lobe.key]) for measure in shown))
    return table


def _cell(measure: Measure, found: Mapping[str, float], planted: Mapping[str, float]) -> str:
    return f"{measure.format(found[measure.key])} [dim]({planted[measure.key]:.{measure.unit.decimals}f})"
