from itertools import islice

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from parenchyma.evaluation.metrics import (
    at_cutoff,
    baseline_scores,
    calibration,
    compare_with_baseline,
    group_values,
    predictive_values,
)
from parenchyma.training.auc import ClassCounts, Estimate, ScoredCases, auc, resampled_aucs, youden_cutoff


def scored_cases(labels, scores, patients=None):
    patients = range(len(labels)) if patients is None else patients
    return ScoredCases(np.array(patients).astype(str), np.array(labels, bool), np.array(scores, float))


def binormal(size=100, separation=1.2):
    labels = np.arange(2 * size) % 2
    return scored_cases(labels, np.random.default_rng(1).normal(separation * labels))


def test_the_interval_agrees_with_delongs():
    cohort = binormal()
    wins = cohort.scores[cohort.labels][:, None] > cohort.scores[~cohort.labels]
    half_width = 1.96 * np.sqrt((wins.mean(0).var(ddof=1) + wins.mean(1).var(ddof=1)) / 100)

    found = auc(cohort)

    assert found.value == pytest.approx(wins.mean())
    assert (found.low, found.high) == pytest.approx(wins.mean() + half_width * np.array([-1, 1]), abs=0.008)


def test_more_cases_of_the_same_patients_in_any_order_do_not_change_the_interval():
    once, order = binormal(30), np.random.default_rng(2).permutation(np.tile(np.arange(60), 5))
    five_times = ScoredCases(once.patients[order], once.labels[order], once.scores[order])
    assert vars(auc(five_times)) == pytest.approx(vars(auc(once)))


def test_each_resample_has_scikit_learns_auc_even_with_ties():
    cohort = binormal(20)
    cohort = scored_cases(cohort.labels, cohort.scores.round(), np.arange(40) // 3)
    expected = [
        metrics.roc_auc_score(cohort.labels, cohort.scores, sample_weight=drawn)
        for drawn in islice(cohort.resamples(), 10)
    ]
    assert resampled_aucs(cohort)[:10] == pytest.approx(expected)


def test_too_few_patients_give_no_interval_and_one_class_gives_no_auc():
    assert auc(scored_cases([0, 0, 1, 1], [1, 3, 2, 4])) == Estimate(0.75)
    assert auc(scored_cases([1, 1], [1, 2])) is None


def test_the_metrics_at_a_cutoff_match_scikit_learn():
    cohort = binormal().where(np.arange(200) % 6 != 0)
    labels, called = cohort.labels, cohort.scores >= 0.3

    found = at_cutoff(cohort, 0.3)

    for estimate, expected in [
        (found.accuracy, metrics.accuracy_score(labels, called)),
        (found.sensitivity, metrics.recall_score(labels, called)),
        (found.specificity, metrics.recall_score(~labels, ~called)),
        (found.precision, metrics.precision_score(labels, called)),
        (found.npv, metrics.precision_score(~labels, ~called)),
        (found.f1, metrics.f1_score(labels, called)),
    ]:
        assert estimate.value == pytest.approx(expected)
        assert expected - 0.15 < estimate.low < expected < estimate.high < expected + 0.15


def test_ppv_is_undefined_if_no_case_is_predicted_positive():
    found = at_cutoff(binormal(10), 99)
    assert (found.precision, found.sensitivity.value, found.false_negatives) == (None, 0, 10)


def test_perfect_predictions_get_an_exact_binomial_interval():
    found = at_cutoff(binormal(10, separation=20), 10)
    exact = binomtest(10, 10).proportion_ci()
    assert (found.sensitivity.low, found.specificity.high) == pytest.approx(exact)
    assert found.f1 == Estimate(1)


def test_the_cutoff_lies_midway_across_the_best_gap():
    assert youden_cutoff(scored_cases([0, 1, 0, 0, 1, 1], [0.1, 0.15, 0.2, 0.3, 0.7, 0.9])) == 0.5


def test_true_probabilities_lie_on_the_calibration_diagonal():
    random = np.random.default_rng(3)
    scores = random.uniform(size=5000)
    bins = calibration(scored_cases(random.uniform(size=5000) < scores, scores))
    assert [each.cases for each in bins] == [500] * 10
    assert [each.share_present for each in bins] == pytest.approx(
        [each.mean_score for each in bins], abs=0.06
    )


def test_a_patient_counts_once_and_stays_in_one_fold():
    cohort = scored_cases([1, 0, 0, 0, 1, 1], range(6), list("aabcdd"))
    folds = cohort.folds(2)
    assert cohort.patient_counts == ClassCounts(2, 2)
    assert folds[0] == folds[1] != folds[4] == folds[5]


def test_the_baseline_is_not_fitted_on_the_patient_that_it_scores():
    cohort = scored_cases(np.arange(40) // 2 % 2, np.zeros(40), np.arange(40) // 2)
    noise = [{"fsad_pct": a, "emphysema_pct": b} for a, b in np.random.default_rng(4).uniform(size=(40, 2))]
    changed = [{"fsad_pct": 90, "emphysema_pct": 90}, *noise[1:]]

    before, after = (baseline_scores(cohort, each).scores for each in (noise, changed))

    assert after[1] == before[1]  # the same patient's other case
    assert (after[2:] != before[2:]).any()


def test_a_model_that_only_restates_fsad_gains_nothing_over_the_baseline():
    cohort = binormal(separation=2)
    found = compare_with_baseline(
        cohort, [{"fsad_pct": 15 + 5 * s, "emphysema_pct": 2} for s in cohort.scores]
    )
    assert found.auc.value == pytest.approx(0.92, abs=0.04)
    assert -0.02 < found.gain.low <= found.gain.value <= found.gain.high < 0.02  # paired, and so narrow


def sizes(values):
    return {name: int(members.sum()) for name, members in group_values(values).items()}


def test_groups_ignore_letter_case_and_keep_empty_cells_apart():
    assert sizes(["GE", "ge", "", "Canon"]) == {"Canon": 1, "GE": 2, "(empty)": 1}
    assert sizes(["10", "2", "2.0", "2E+00"]) == {"2": 3, "10": 1}


def test_many_numbers_are_grouped_by_quartile_and_many_words_by_the_commonest():
    ages = [*map(str, range(41, 80)), "80,5", "n/a"]
    assert sizes(ages) == {"41 to 50": 10, "51 to 60": 10, "61 to 70": 10, "71 to 80.5": 10, "(others)": 1}
    assert sizes(["z", *"abcdefghijklmnopqrstuvwxyz"]).items() >= {"z": 2, "(others)": 14}.items()


def test_predictive_values_follow_prevalence_and_keep_an_interval_at_100_percent():
    found = at_cutoff(scored_cases([1] * 20 + [0] * 20, [1] * 25 + [0] * 15), 0.5)
    rare, *_, even = predictive_values(found)

    assert (found.npv.value, found.npv.low) == pytest.approx((1, binomtest(15, 15).proportion_ci().low))
    assert (even.ppv.value, rare.ppv.value) == pytest.approx((found.precision.value, 1 / (1 + 99 * 0.25)))
    assert even.npv.low < found.npv.low < rare.npv.low < rare.npv.value == 1
    assert rare.ppv.low < rare.ppv.value < rare.ppv.high
