import numpy as np
import pytest

from analyzers.models.card import InputSpec
from analyzers.phantom.prm_cohort import DiseaseBurden, simulate_prm, write_cohort
from analyzers.protocol import Options
from parenchyma.training.labels import read_labels
from parenchyma.training.preprocessing import load_pair


@pytest.mark.parametrize(
    ("has_copd", "means", "deviations"), [(False, (11.2, 1.7), (13.4, 2.5)), (True, (23.7, 8.5), (13.6, 7.5))]
)
def test_disease_is_drawn_as_in_the_papers_first_table(has_copd, means, deviations):
    random = np.random.default_rng(0)
    drawn = [DiseaseBurden.drawn(has_copd, random) for _ in range(1500)]
    percents = [(burden.fsad_pct, burden.emphysema_pct) for burden in drawn]

    assert np.mean(percents, 0) == pytest.approx(means, rel=0.1)
    assert np.std(percents, 0) == pytest.approx(deviations, rel=0.12)


def test_the_amount_of_disease_changes_nothing_but_the_disease():
    healthy, ill = (
        simulate_prm(burden, seed=5).values for burden in (DiseaseBurden(0, 0), DiseaseBurden(30, 12))
    )

    assert np.array_equal(healthy, ill > 0)
    assert np.bincount(ill[ill > 0]) / healthy.sum() == pytest.approx([0, 0.58, 0.3, 0.12], abs=0.001)


def test_lungs_vary_in_size_and_disease_is_mostly_in_the_upper_zones():
    litres, upper_shares = [], []
    for seed in range(8):
        simulated = simulate_prm(DiseaseBurden(20, 5), seed)
        z, diseased_z = (np.nonzero(simulated.values > label)[0] for label in (0, 1))
        litres.append(len(z) * simulated.grid.voxel_ml / 1000)
        upper_shares.append(np.mean(diseased_z > np.quantile(z, 1 / 3)))

    assert 1.5 < min(litres) < 0.7 * max(litres) < 6
    assert np.mean(upper_shares) > 0.72


def test_the_cohort_is_read_as_training_reads_it(tmp_path):
    rows = read_labels(write_cohort(tmp_path, 2))
    sample = load_pair(rows[1].paths, InputSpec(kind="prm", shape=(32, 32, 32)), Options())

    assert [row.label for row in rows] == [False, True]
    assert sample.measurements == pytest.approx(
        vars(DiseaseBurden.drawn(True, np.random.default_rng(1))), abs=0.01
    )
