import numpy as np
import pytest

from analyzers.ct import dense_lung, lobes
from analyzers.lungs.dense_lung import DenseLung
from analyzers.results import Outline


@pytest.mark.slow
@pytest.mark.parametrize(("analyzer", "thickness_mm"), [("lung_density", 2.5), ("lung_volumes", 8)])
def test_dense_lung_gets_a_warning_a_volume_and_a_contour(
    analyze_variant, monkeypatch, phantom, analyzer, thickness_mm
):
    sides = np.zeros_like(phantom.lungs)
    sides[10:20, 10:20, 10:20] = 2
    monkeypatch.setattr(dense_lung, "find_dense_lung", lambda *_: DenseLung(sides, {2: 343.0}))
    result = analyze_variant(options={"maps": True}, SliceThickness=thickness_mm)[analyzer]

    volumes_ml = {
        key: each["dense_lung_ml"] for key, each in result.measurements.items() if "dense_lung_ml" in each
    }
    assert volumes_ml == {"whole_lung": 340, "left_lung": 340}
    assert all("about 340 mL on the left" in text for text in (result.warnings[0], result.findings.summary))
    assert "not counted in any lung or lobe" in result.findings.summary
    assert result.findings.label_maps[-1].outline is Outline.CONTOUR
    assert [segment.key for segment in result.findings.label_maps[-1].segments] == ["left_dense_lung"]
    assert np.array_equal(result.findings.maps["dense_lung"].values, sides)
    assert not any("outside the mask" in note for note in result.findings.notes)


@pytest.mark.slow
def test_the_figures_outlast_a_failure_of_either_network(analyze_variant, monkeypatch, single_result):
    def fail(*_):
        raise RuntimeError("No memory is left in /srv/secret.")

    monkeypatch.setattr(dense_lung, "find_dense_lung", fail)
    monkeypatch.setattr(lobes, "segment_lobes", fail)
    result = analyze_variant()["lung_density"]

    kept = {key: each for key, each in single_result.measurements.items() if "lobe" not in key}
    assert result.measurements == kept
    warnings = " ".join(result.warnings)
    assert "Dense lung was not looked for" in warnings
    assert "Lobes are not reported" in warnings
    assert "secret" not in warnings
