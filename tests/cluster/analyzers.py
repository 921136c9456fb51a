"""The analyzers of the cluster's workers: one for CT that a test can pause, and one for radiographs."""

import os
import time
from pathlib import Path

from tests.faults.scripted import Scripted, WholePair


class PausingAnalyzer(WholePair):
    """Waits while a file named after the study's UID exists. First it writes a file that names its worker."""

    def run(self, case):
        if (pause := Path(os.environ["PAUSES"], case.study.uid)).exists():
            pause.with_name(f"{pause.name}-{os.getppid()}").touch()
        while pause.exists():
            time.sleep(0.02)
        return super().run(case)


class RadiographAnalyzer(Scripted):
    name = "film"

    def accepts(self, instance):
        return instance.modality == "DX"


def installed(folder):
    environment = WholePair.installed(folder)
    (entry_points,) = folder.glob("site/*/entry_points.txt")
    entries = f"tiny_pair = {__name__}:PausingAnalyzer\nfilm = {__name__}:RadiographAnalyzer\n"
    entry_points.write_text(f"[parenchyma.analyzers]\n{entries}")
    (folder / "pauses").mkdir()
    return environment | {"PAUSES": str(folder / "pauses")}
