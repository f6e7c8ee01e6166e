"""Computes the validation metrics with their 95% confidence intervals, by the same definitions for every method.

Pairs that share a prompt are correlated: a ranked row of 9 responses makes 36 pairs of them. So the unit that is
sampled is the prompt, and variances are cluster-robust. scripts/interval_coverage.py measures the coverage.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from nemo_mwpo.methods import PairScores
from nemo_mwpo.methods.baselines.apo import APOZero
from nemo_mwpo.methods.dpo import DPO
from nemo_mwpo.scoring.metrics import pair_metrics

# Each metric's title, and its key in JSON. Higher is better in all.
KEYS = {
    "agreement": "agreement",
    "pessimistic agreement": "pessimistic_agreement",
    "agreement per token": "agreement_per_token",
    "reward accuracy": "reward_accuracy",
    "absolute margin": "absolute_margin",
    "pessimistic margin": "pessimistic_margin",
    "chosen log-probability": "chosen_logp",
    "chosen log-probability per token": "chosen_logp_per_token",
}
PROPORTIONS = ("agreement", "pessimistic agreement", "agreement per token", "reward accuracy")
REFERENCE_METRICS = ("pessimistic agreement", "pessimistic margin", "reward accuracy")
# Pseudo-observations (their count, sum and sum of squares), which keep a proportion's coverage when pairs are few
_AGRESTI_COULL = (4, 2, 2)  # for one proportion
_AGRESTI_MIN = (2, 0, 1)  # for a paired difference of two
# The 97.5% quantile of Student's t, by degrees of freedom
_T_QUANTILES = {np.inf: 1.96, 30: 2.042, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303, 1.5: 6.017, 1: 12.706}

_Variance = tuple[float, float]  # a variance, and its degrees of freedom


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def as_json(self) -> dict[str, float | None]:
        """An infinite bound becomes null, since JSON has no infinity."""
        return {key: value if math.isfinite(value) else None for key, value in asdict(self).items()}

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def estimates(seeds: Sequence[PairScores], prompt_ids: np.ndarray | None = None) -> dict[str, Estimate]:
    """Returns each metric's mean by its title, from several seeds' scores of the same pairs.

    ``prompt_ids`` is [pairs], and numbers each pair's prompt from 0. Without it, every pair has a prompt of its own.
    """
    return {name: _estimate(name, prompt_ids, values) for name, values in values_per_pair(seeds).items()}


def differences(
    seeds: Sequence[PairScores], baseline: Sequence[PairScores], prompt_ids: np.ndarray | None = None
) -> dict[str, Estimate]:
    """Returns each metric's paired difference, ``seeds`` minus ``baseline``.

    The metrics that depend on the reference model are left out unless both had the same one.
    """
    if not seeds or not baseline:
        return {}
    values, baseline_values = values_per_pair(seeds), values_per_pair(baseline)
    names = [name for name in values if name in baseline_values]
    if not _have_same_reference(seeds[0], baseline[0]):
        names = [name for name in names if name not in REFERENCE_METRICS]
    return {name: _estimate(name, prompt_ids, values[name], baseline_values[name]) for name in names}


def mean_estimate(values: np.ndarray) -> Estimate:
    """Returns the mean of independent ``values``."""
    return _estimate("mean", None, values[None])


def values_per_pair(seeds: Sequence[PairScores]) -> dict[str, np.ndarray]:
    """Returns [seeds, pairs] values for each metric that all seeds have, with NaN where a pair does not count."""
    by_seed = [_values_of_seed(scores) for scores in seeds]
    if not by_seed:
        return {}
    names = [name for name in KEYS if all(name in seed and not np.isnan(seed[name]).all() for seed in by_seed)]
    return {name: np.array([seed[name] for seed in by_seed], float) for name in names}


def _have_same_reference(scores: PairScores, other: PairScores) -> bool:
    if scores.reference_chosen is None or other.reference_chosen is None:
        return False
    return scores.reference_chosen.allclose(other.reference_chosen, rtol=1e-4)


def _values_of_seed(scores: PairScores) -> dict[str, np.ndarray]:
    """Returns [pairs] values for each metric that can be computed from these scores."""
    chosen, margin = scores.policy_chosen.numpy(), scores.policy_margin().numpy()
    if scores.desirable is not None:
        chosen = np.where(scores.desirable > 0, chosen, np.nan)
    values = {
        "chosen log-probability": chosen,
        "chosen log-probability per token": chosen / scores.chosen_tokens.numpy(),
    }
    if scores.desirable is not None:
        return values | {"reward accuracy": pair_metrics(APOZero(), scores)["reward_accuracy"].numpy()}
    if not scores.rejected_tokens.all():  # as in SFT
        return values
    values |= {
        "agreement": margin > 0,
        "agreement per token": scores.policy_margin(average=True).numpy() > 0,
        "absolute margin": margin,
    }
    if scores.reference_chosen is not None:
        is_pessimistic = scores.reference_margin().numpy() < 0
        values["pessimistic agreement"] = np.where(is_pessimistic, margin > 0, np.nan)
        values["pessimistic margin"] = np.where(is_pessimistic, margin, np.nan)
        values["reward accuracy"] = pair_metrics(DPO(), scores)["reward_accuracy"].numpy()  # It allows for rounding.
    return values


def _estimate(
    name: str, prompt_ids: np.ndarray | None, values: np.ndarray, baseline: np.ndarray | None = None
) -> Estimate:
    """Returns the mean of ``values``, minus that of ``baseline`` if given. Both are [seeds, pairs].

    The interval adds the variance from the choice of prompts to that from the seeds.
    """
    is_difference = baseline is not None
    samples = [values] if baseline is None else [values, baseline]
    is_counted = np.all([~np.isnan(sample).all(axis=0) for sample in samples], axis=0)  # [pairs]
    samples = [sample[:, is_counted] for sample in samples]
    per_pair = np.nanmean(samples[0], axis=0)
    if is_difference:
        per_pair = per_pair - np.nanmean(samples[1], axis=0)
    prompt_ids = np.arange(len(per_pair)) if prompt_ids is None else prompt_ids[is_counted]
    value = float(per_pair.mean())
    if name in PROPORTIONS:
        centre, from_prompts = _adjusted_proportion(per_pair, prompt_ids, is_difference)
    elif _effective_prompts(prompt_ids) > 1:
        centre, from_prompts = value, _variance_from_prompts(per_pair, prompt_ids)
    else:
        return Estimate(value, -np.inf, np.inf)
    from_seeds = [_variance_from_seeds(sample) for sample in samples if len(sample) > 1]
    half_width = _half_width([from_prompts, *from_seeds])
    low, high = min(centre - half_width, value), max(centre + half_width, value)
    if name in PROPORTIONS:
        low, high = max(low, -1.0 if is_difference else 0.0), min(high, 1.0)
    return Estimate(value, float(low), float(high))


def _adjusted_proportion(values: np.ndarray, prompt_ids: np.ndarray, is_difference: bool) -> tuple[float, _Variance]:
    """Returns the mean of [pairs] ``values`` and its variance, after adding Agresti's pseudo-observations."""
    count = _effective_pairs(values, prompt_ids)
    added_count, added_sum, added_squares = _AGRESTI_MIN if is_difference else _AGRESTI_COULL
    total = count + added_count
    centre = (count * float(values.mean()) + added_sum) / total
    mean_square = (count * (values**2).mean() + added_squares) / total
    return centre, ((mean_square - centre**2) / total, np.inf)


def _effective_prompts(prompt_ids: np.ndarray) -> float:
    """Returns Kish's effective count of prompts, which is below the real one if some have more pairs than others."""
    return len(prompt_ids) ** 2 / float((np.bincount(prompt_ids) ** 2).sum())


def _variance_from_prompts(values: np.ndarray, prompt_ids: np.ndarray) -> _Variance:
    """Returns the cluster-robust variance of the mean of [pairs] ``values``, with each prompt as a cluster.

    Residuals are summed within a prompt before they are squared, with Bell and McCaffrey's correction for few
    clusters (CR2). With one pair to a prompt, this is the usual s² / n, with n − 1 degrees of freedom.
    """
    residuals = np.bincount(prompt_ids, values - values.mean())  # [prompts]
    leverage = np.bincount(prompt_ids) / len(values)
    variance = (residuals**2 / (1 - leverage)).sum() / len(values) ** 2
    return float(variance), _effective_prompts(prompt_ids) - 1


def _effective_pairs(values: np.ndarray, prompt_ids: np.ndarray) -> float:
    """Returns how many independent pairs would tell as much as these do: Korn and Graubard's effective sample size."""
    prompts = _effective_prompts(prompt_ids)
    if prompts == 1 or values.min() == values.max():  # Nothing shows how alike a prompt's pairs are.
        return prompts
    variance, freedom = _variance_from_prompts(values, prompt_ids)
    design_effect = max(1.0, variance / (values.var(ddof=1) / len(values)))
    return len(values) / design_effect * (_t_quantile(len(values) - 1) / _t_quantile(freedom)) ** 2


def _variance_from_seeds(values: np.ndarray) -> _Variance:
    """Returns the variance that the choice of seeds gives the mean of [seeds, pairs] ``values``."""
    return np.nanmean(values, axis=1).var(ddof=1) / len(values), len(values) - 1


def _half_width(variances: Sequence[_Variance]) -> float:
    """Returns half the width of the interval for a sum of independent variances, by Welch and Satterthwaite."""
    total = sum(variance for variance, _ in variances)
    if not total:
        return 0.0
    inverse_freedom = sum((variance / total) ** 2 / freedom for variance, freedom in variances)
    return _t_quantile(1 / inverse_freedom if inverse_freedom else np.inf) * total**0.5


def _t_quantile(freedom: float) -> float:
    """Returns the 97.5% quantile of Student's t, interpolated in the inverse of the degrees of freedom."""
    return float(np.interp(1 / freedom, [1 / known for known in _T_QUANTILES], list(_T_QUANTILES.values())))
