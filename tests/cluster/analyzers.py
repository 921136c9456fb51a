"""An analyzer that a test can hold in the middle of its work."""

import os
import time
from pathlib import Path

from tests.faults.scripted import Scripted, WholePair


class PausingAnalyzer(WholePair):
    """It waits while a file has its study's UID as a name, and first says which worker it works for."""

    def run(self, case):
        if (hold := Path(os.environ["HOLDS"], case.study.uid)).exists():
            hold.with_name(f"{hold.name}-{os.getppid()}").touch()
        while hold.exists():
            time.sleep(0.02)
        return super().run(case)


class Film(Scripted):
    name = "film"

    def accepts(self, instance):
        return instance.modality == "DX"


def installed(folder):
    environment = WholePair.installed(folder)
    (entry_points,) = folder.glob("site/*/entry_points.txt")
    entry_points.write_text(
        f"[parenchyma.analyzers]\ntiny_pair = {__name__}:PausingAnalyzer\nfilm = {__name__}:Film\n"
    )
    (folder / "holds").mkdir()
    return environment | {"HOLDS": str(folder / "holds")}
