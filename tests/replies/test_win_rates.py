from dataclasses import astuple

import numpy as np
import pytest

from nemo_mwpo.replies.judging.win_rates import length_controlled, raw


def test_without_ties_the_interval_is_agresti_and_coulls():
    # (81 + 1.92) / 266.84 ± 1.96 √(0.3107 × 0.6893 / 266.84)
    assert astuple(raw(np.repeat([1.0, 0.0], [81, 182]))) == pytest.approx((81 / 263, 0.2552, 0.3663), abs=1e-4)


def test_few_pairs_prove_nothing_and_ties_add_no_noise():
    assert raw(np.ones(3)).low < 0.5 < raw(np.ones(10)).low < raw(np.ones(10)).high == 1
    assert 0.45 < raw(np.full(100, 0.5)).low < 0.5
    assert raw(np.repeat([1.0, 0.5], [12, 200])).low > 0.5


@pytest.mark.parametrize(("merit", "identical"), [(0.0, 0.0), (1.0, 0.0), (1.0, 0.5)])
def test_the_controlled_interval_covers_the_rate_at_equal_length(merit, identical):
    generator, covered = np.random.default_rng(0), []
    truth = identical / 2 + (1 - identical) / (1 + np.exp(-merit))
    for _ in range(200):
        differences = generator.normal(200, 300, generator.binomial(200, 1 - identical))
        logits = merit + 2 * np.tanh(differences / np.hypot(200, 300))
        wins = (generator.logistic(size=len(logits)) < logits).astype(float)
        rate = length_controlled(wins, differences, 200 - len(wins))
        covered.append(rate.low < truth < rate.high)
    assert 0.91 <= np.mean(covered) <= 0.99


def test_a_judge_of_length_alone_gives_no_side_the_win():
    differences = np.arange(-20, 81) + 0.5
    wins = (differences > 0).astype(float)
    rate = length_controlled(wins, differences)
    assert raw(wins).low > 0.7 and rate.low < 0.5 < rate.high


def test_a_side_that_always_wins_has_a_finite_interval_and_the_other_its_mirror():
    differences = np.arange(-10, 30)
    rate, other = length_controlled(np.ones(40), differences), length_controlled(np.zeros(40), -differences)
    assert 0.8 < rate.low < rate.value < rate.high < 1
    assert astuple(other) == pytest.approx((1 - rate.value, 1 - rate.high, 1 - rate.low))


def test_equal_length_is_not_extrapolated_to():
    assert length_controlled(np.ones(100), np.arange(100) - 3.5) is None
    assert length_controlled(np.ones(0), np.ones(0), identical=50) is None
    assert length_controlled(np.repeat([1.0, 0.0], [75, 25]), np.zeros(100)).value == pytest.approx(0.75, abs=0.01)
