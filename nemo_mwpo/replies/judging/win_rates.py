"""Computes A's win rate against B, raw and length-controlled, with 95% intervals.

A preference is 1 where A wins, 0 where B does, and between the two for a tie.
"""

import math
from dataclasses import dataclass

import numpy as np

MIN_LONGER_REPLIES = 5  # that each of A and B needs for a length-controlled rate
_Z = 1.96
# The standard deviations of the Gaussian priors on the intercept and the slope. They keep both finite where one side
# wins every match, or length alone decides.
_PRIOR_DEVIATIONS = np.array([2.5, 10.0])
_NEWTON_STEPS = 50


@dataclass(frozen=True)
class WinRate:
    """A win rate with its 95% interval."""

    value: float
    low: float
    high: float


def raw(preferences: np.ndarray) -> WinRate:
    """Returns the mean preference, with Agresti and Coull's interval.

    That interval adds about two wins and two losses. The variance is the observed one, which ties make smaller.
    """
    value, count = preferences.mean(), len(preferences) + _Z**2
    centre = (preferences.sum() + _Z**2 / 2) / count
    mean_square = ((preferences**2).sum() + _Z**2 / 2) / count
    half = _Z * math.sqrt((mean_square - centre**2) / count)
    return WinRate(float(value), float(max(0, centre - half)), float(min(1, centre + half)))


def length_controlled(preferences: np.ndarray, differences: np.ndarray, identical: int = 0) -> WinRate | None:
    """Returns σ(θ), from the logistic fit P(A wins) = σ(θ + φ·tanh(d / rms(d))), where d is A's length less B's.

    This is the length term of AlpacaEval 2's model (``metrics/glm_winrate.py``), without its term for each
    instruction's difficulty. There is no result where equal length lies outside what the matches show.

    The arrays leave out the ``identical`` matches. Those are ties by construction, and would pull θ to 0 for all.

    AlpacaEval 2 scales d by its standard deviation instead, and regularises with stored baselines. Our interval comes
    from the fit's curvature, and errs wide when the judge gives many ties.
    """
    if min((differences >= 0).sum(), (differences <= 0).sum()) < MIN_LONGER_REPLIES:
        return None
    scale = math.sqrt(np.mean(differences.astype(float) ** 2)) or 1
    features = np.stack([np.ones(len(differences)), np.tanh(differences / scale)], axis=1)
    weights, prior = np.zeros(2), np.diag(_PRIOR_DEVIATIONS**-2)
    for _ in range(_NEWTON_STEPS):
        probabilities = _sigmoid(features @ weights)
        covariance = np.linalg.inv(features.T * (probabilities * (1 - probabilities)) @ features + prior)
        weights += covariance @ (features.T @ (preferences - probabilities) - prior @ weights)
    low, value, high = _sigmoid(weights[0] + np.array([-_Z, 0, _Z]) * math.sqrt(covariance[0, 0])).tolist()
    # Mix the identical matches back in, as ties. Other prompts would also give another fraction of them.
    count = len(preferences) + identical
    fraction = len(preferences) / count
    fraction_error = _Z * (value - 0.5) * math.sqrt(fraction * (1 - fraction) / count)
    overall = 0.5 + fraction * (value - 0.5)
    below, above = (math.hypot(fraction * (bound - value), fraction_error) for bound in (low, high))
    return WinRate(overall, max(0, overall - below), min(1, overall + above))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2
