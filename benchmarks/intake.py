"""C-STORE speed against Orthanc, and the listener's memory. Run it alone: python -m benchmarks.intake"""

import argparse
import os
import shutil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.intake_peers import cpu_seconds, resident_mb, store, write_series
from benchmarks.runs import Scoreboard
from tests.peers import LOOPBACK, Orthanc, Serve, write_config

DURABLE = {"SyncStorageArea": True, "DicomModalities": {"pacs": ["PACS", LOOPBACK, 1]}}
NEVER_ANALYSE = {"quiet_seconds": 3600, "max_wait_seconds": 3600}
TARGET_RATIOS = {1: 0.8, 8: 0.9}  # by the number of associations
STUDY_IMAGES = 1000
WARM_UP_IMAGES = 2000  # the caches are full after this many


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="0 skips the speed test")
    parser.add_argument("--images", type=int, default=400, help="in each round")
    parser.add_argument(
        "--memory-images", type=int, default=20_000, help="half a MB each; 0 skips the memory test"
    )
    parser.add_argument("--scratch", help="a folder on a real disk, since fsync is free on tmpfs")
    arguments = parser.parse_args()
    with Scoreboard() as board:
        for measure, amount in ((compare_speed, arguments.rounds), (watch_memory, arguments.memory_images)):
            if amount:
                with (
                    TemporaryDirectory(dir=arguments.scratch) as scratch,
                    Serve(write_config(scratch, 1, **NEVER_ANALYSE)) as node,
                ):
                    measure(board, node, Path(scratch), arguments)


def compare_speed(board, node, scratch, arguments):
    with Orthanc(scratch / "orthanc", DURABLE) as orthanc:
        receivers = {
            "PARENCHYMA": (node.port, node.process.pid),
            orthanc.ae_title: (orthanc.dicom_port, orthanc._process.pid),
        }
        one_round(receivers, scratch, 1, arguments.images)  # while the worker loads its models
        for associations in TARGET_RATIOS:
            orders = [dict(sorted(receivers.items(), reverse=n % 2)) for n in range(arguments.rounds)]
            rounds = [one_round(order, scratch, associations, arguments.images) for order in orders]
            report(board, associations, *([each[title] for each in rounds] for title in receivers))


def one_round(receivers, scratch, associations, images):
    """Send the same new studies to each. Return its images per second and CPU milliseconds per image."""
    folders = [write_series(scratch / "sent" / str(n), images // associations) for n in range(associations)]
    figures, images = {}, images - images % associations
    for title, (port, pid) in receivers.items():
        os.sync()
        before, seconds = cpu_seconds(pid), store(port, title, folders)
        figures[title] = images / seconds, 1000 * (cpu_seconds(pid) - before) / images
    shutil.rmtree(scratch / "sent")
    return figures


def report(board, associations, ours, theirs):
    ratios = sorted(our[0] / their[0] for our, their in zip(ours, theirs, strict=True))
    (speed, cpu_ms), (their_speed, their_cpu_ms) = (
        map(median, zip(*each, strict=True)) for each in (ours, theirs)
    )
    board.check(
        f"Speed, ratio to Orthanc, {associations} at once",
        f"{median(ratios):.2f}",
        f"≥ {TARGET_RATIOS[associations]}",
        median(ratios) >= TARGET_RATIOS[associations],
        f"From {ratios[0]:.2f} to {ratios[-1]:.2f}. Images per second: {speed:.0f} and {their_speed:.0f}. "
        f"CPU per image: {cpu_ms:.1f} and {their_cpu_ms:.1f} ms",
    )


def watch_memory(board, node, scratch, arguments):
    """storescu gives each repeat new UIDs, and each association a new study."""
    folder, sizes_mb = write_series(scratch / "sent", 1), []
    for _ in range(arguments.memory_images // STUDY_IMAGES):
        store(node.port, "PARENCHYMA", [folder], "--repeat", str(STUDY_IMAGES), "+IR", "500", "+IS", "2")
        sizes_mb.append(resident_mb(node.process.pid))
    stored = sum(1 for _ in scratch.glob("data/images/*/*/*"))
    warm_mb = sizes_mb[WARM_UP_IMAGES // STUDY_IMAGES - 1]
    details = f"{warm_mb:.0f} MB after {WARM_UP_IMAGES:,} images, {sizes_mb[-1]:.0f} MB after {stored:,}"
    board.at_most("Growth of the listening process, MB", max(sizes_mb) - warm_mb, 10, details)


if __name__ == "__main__":
    main()
