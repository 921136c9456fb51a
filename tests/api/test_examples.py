"""The Python examples in the manual run, and so do those of version 0.1.0."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydicom import dcmread

from analyzers.phantom.files import write_radiograph
from analyzers.results import VoxelMap
from analyzers.volume_files import write_map
from tests.peers import PARENCHYMA

ROOT = Path(__file__).parents[2]
OLD_DOCS = Path(__file__).with_name("docs_0.1.0")


@pytest.fixture
def run_examples(phantom, phantom_folder, tmp_path, monkeypatch, capsys):
    """Run a page's examples in order, in a folder that has the files that they name. Return their output."""
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    Path("scans/ct").symlink_to(phantom_folder)
    write_radiograph(phantom, Path("scans"))
    Path("parenchyma-demo").symlink_to(tmp_path)
    for name, volume in (("in.nii.gz", phantom.inspiration), ("ex.nii.gz", phantom.expiration)):
        write_map(VoxelMap(volume.hu, volume.grid), Path(name))

    def run(page):
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)), {})
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize("folder", [ROOT, OLD_DOCS], ids=["current", "0.1.0"])
def test_the_readmes_example_prints_figures(run_examples, folder):
    printed = run_examples(folder / "README.md")
    assert re.search("copd_prm done .*fsad_pct", printed)
    assert "cf_ild done" in printed


@pytest.mark.slow
def test_the_api_pages_examples_print_figures_and_write_files(run_examples):
    printed = run_examples(ROOT / "docs/python.md")
    assert re.search("copd_prm done .*fsad_pct", printed)
    assert "{'done': 2}" in printed
    assert re.search(r"^-[789]\d\d\.\d+$", printed, re.M)  # the mean HU inside the resampled mask
    assert all(map(Path.is_file, map(Path, ["out/results.csv", "emphysema.nii.gz", "report.png"])))


@pytest.mark.slow
def test_the_example_of_0_1_0_prints_scores_and_writes_objects(run_examples):
    printed = run_examples(OLD_DOCS / "analyze.md")
    assert re.search("PHANTOM-001 done .*fsad_pct", printed)
    assert "COPD score" in printed
    assert {"SR", "SEG"} < {dcmread(path).Modality for path in Path().glob("*.dcm")}


@pytest.mark.slow
@pytest.mark.parametrize("docs", [ROOT / "docs", OLD_DOCS], ids=["current", "0.1.0"])
def test_the_example_analyzer_installs_and_weighs_the_phantom(docs, phantom_folder, tmp_path):
    page = docs / "writing-an-analyzer.md"
    for name, text in re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", "site", "./lung-mass"]
    subprocess.run(install, cwd=tmp_path, check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}
    listing = (
        "import sys, analyzers.protocol as p; p.installed_analyzers(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", listing], env=environment, check=True)
    analyze = [PARENCHYMA, "analyze", phantom_folder, "--out", tmp_path / "out"]
    printed = subprocess.check_output(analyze, env=environment, text=True)

    results = json.loads((tmp_path / "out/result.json").read_text("utf-8"))["results"]
    by_name = {result["analyzer"]: result for result in results}
    result = by_name["lung_mass"]
    for region in ("whole_lung", "right_lung", "left_lung"):
        lung = by_name["copd_prm"]["measurements"][region]
        mass_g = lung["inspiratory_volume_l"] * (lung["mean_hu"] + 1000)
        assert result["measurements"][region]["mass_g"] == pytest.approx(mass_g, rel=1e-3)
    assert re.search(rf"mass_g +{result['measurements']['whole_lung']['mass_g']:.4g}", printed)
    objects = [dcmread(tmp_path / "out" / path) for path in result["objects"] if path.endswith(".dcm")]
    assert {dataset.Modality for dataset in objects} >= {"SR", "SEG"}
