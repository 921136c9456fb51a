"""Full-size studies per hour through a node with one worker: python -m benchmarks.throughput"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.radiograph import write_full_size
from benchmarks.scans import simulated_pair
from benchmarks.traffic import Template, department
from tests.peers import wait_for

GB = 1e9


def templates(scratch):
    pair = simulated_pair("copd")
    inspiration, expiration = sorted(pair.inspiration.iterdir()), sorted(pair.expiration.iterdir())
    write_full_size(radiograph := scratch / "radiograph.dcm")
    yield "CT pair", Template(inspiration + expiration), 4
    yield "Single CT", Template(inspiration), 6
    yield "Radiograph", Template([radiograph]), 60


def run(site, template, studies):
    began = time.monotonic()
    uids = [uid for _ in range(studies) for uid in site.send([template])]
    wait_for(site.is_idle, 3600, 0.2)
    if {site.states()[uid] for uid in uids} != {"done"}:
        raise SystemExit(f"Not every study is done.\n{site.node.log}")
    return time.monotonic() - began


def stored_bytes(site):
    return sum(path.stat().st_size for path in site.folder.glob("data/*/**/*.dcm"))


def main():
    print("| Study | Per hour | Worker's peak, GB | Disk, GB each |\n|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        for name, template, studies in templates(Path(scratch)):
            with TemporaryDirectory() as folder, department(folder, quiet_seconds=0.3) as site:
                run(site, template, 1)  # loads the models
                per_hour = 3600 * studies / run(site, template, studies)
                disk_gb = stored_bytes(site) / (studies + 1) / GB
                peak_gb = max(map(peak_bytes, site.memory_mb())) / GB
                print(f"| {name} | {per_hour:.0f} | {peak_gb:.1f} | {disk_gb:.3f} |", flush=True)


def peak_bytes(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    main()
