"""A phantom's round trip: from a stand-in PACS to a real node, and its results back."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from pydicom import dcmread
from pydicom.uid import CTImageStorage, SecondaryCaptureImageStorage, generate_uid
from pynetdicom import AE, AllStoragePresentationContexts, evt
from rich.console import Console
from rich.table import Table

from analyzers.ct.measures import IN_ORDER
from analyzers.phantom.files import write_study
from analyzers.phantom.pair import PhantomSpec, make_pair
from node.cohort.display import SIDES, activity, figures_table, say
from node.config import Config, Dicom, Limits, Peer
from node.dimse.sender import Fate, Sender
from node.errors import StartError
from node.ledger.reports import StudyReport, StudyState
from node.logs import log_to_stderr
from node.service import Node

LOOPBACK, PACS = "127.0.0.1", "DEMO_PACS"

Figures = Mapping[str, Mapping[str, float]]


def demonstrate(out: Path, spec: PhantomSpec | None = None) -> bool:
    log_to_stderr(logging.WARNING)
    study_uid = generate_uid(None)
    with _step("Making a chest phantom, on inspiration and on expiration"):
        phantom = make_pair(spec or PhantomSpec())
        scans = write_study(phantom, _emptied(out / "scans"), StudyInstanceUID=study_uid)
    with (
        TemporaryDirectory() as data_dir,
        _pacs(_emptied(out / "results")) as pacs,
        Node(_config(data_dir, pacs)) as node,
    ):
        with _step(f"Sending {len(scans)} images by C-STORE to a node on {LOOPBACK}:{node.port}"):
            _send(scans, node)
        with _step("Waiting for the node to analyse them and send its results back"):
            report = node.wait(study_uid)
    return _conclude(report, phantom.truth, out)


@contextmanager
def _step(title: str) -> Iterator[None]:
    with activity() as progress:
        progress.add_task(title)
        yield
    say(f"{title}: done.", "dim")


def _emptied(folder: Path) -> Path:
    """Remove an earlier demo's files, and nothing else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("demo-*.dcm"):
            path.unlink()
    except OSError as error:
        raise StartError(f"{folder} cannot be written ({error.strerror}). Choose another --out.") from error
    return folder


@contextmanager
def _pacs(folder: Path) -> Iterator[Peer]:
    """Run a storage provider that saves what it is sent."""
    numbers = count(1)

    def store(event: evt.Event) -> int:
        (folder / f"demo-{next(numbers):03}-{event.dataset.Modality}.dcm").write_bytes(
            event.encoded_dataset()
        )
        return 0

    entity = AE(PACS)
    entity.supported_contexts, entity.maximum_pdu_size = AllStoragePresentationContexts, 2**20
    server = entity.start_server((LOOPBACK, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, store)])
    assert server is not None
    try:
        yield Peer(ae_title=PACS, host=LOOPBACK, port=server.server_address[1])
    finally:
        entity.shutdown()


def _config(data_dir: str, pacs: Peer) -> Config:
    return Config(
        data_dir=Path(data_dir),
        dicom=Dicom(host=LOOPBACK, port=0),
        peers={"pacs": pacs},
        send_to=("pacs",),
        quiet_seconds=1,
        limits=Limits(reserve_mb=0),
    )


def _send(paths: Sequence[Path], node: Node) -> None:
    peer = Peer(ae_title=node.config.ae_title, host=LOOPBACK, port=node.port)
    sender = Sender(PACS, peer, node.config.limits.send_seconds)
    with sender.connected([CTImageStorage]):
        for path in paths:
            if (answer := sender.store(CTImageStorage, path)).fate is not Fate.STORED:
                raise StartError(f"The node did not take the phantom. {answer.note}")


def _conclude(report: StudyReport, planted: Figures, out: Path) -> bool:
    if report.state is not StudyState.DONE:
        say(f"The study ended as {report.state}. {report.reason}", "red")
        return False
    Console().print(_found_against_planted(report.results[-1].measurements, planted))
    objects = sorted((out / "results").glob("demo-*.dcm"))
    page = next(found for found in map(dcmread, objects) if found.SOPClassUID == SecondaryCaptureImageStorage)
    Image.fromarray(page.pixel_array).save(out / "report.png")
    say(f"The report is {out / 'report.png'}", "bold")
    say(f"The phantom is in {out / 'scans'}, and its {len(objects)} result objects in {out / 'results'}.")
    return True


def _found_against_planted(found: Figures, planted: Figures) -> Table:
    table = figures_table("Found (planted)", SIDES.values())
    for measure in IN_ORDER:
        if measure.key in planted["whole_lung"]:
            cells = (
                f"{measure.format(found[region][measure.key])} "
                f"[dim]({planted[region][measure.key]:.{measure.unit.decimals}f})"
                for region in SIDES
            )
            table.add_row(measure.label, *cells)
    return table
