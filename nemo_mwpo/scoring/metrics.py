"""Computes the metrics of a step or a validation pass. Each is a global sum divided by a global count."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nemo_mwpo.cluster.collectives import Group, all_reduce, global_max
from nemo_mwpo.errors import UserError
from nemo_mwpo.methods import Method, PairScores

Columns = dict[str, Tensor]  # each metric's value for each pair, as [pairs]
Metrics = dict[str, float | None]

# Every line of metrics.jsonl has all of these; one that does not apply is null.
METRICS = (
    "loss",
    "grad_norm",
    "lr",
    "agreement",
    "reward_accuracy",
    "reward_margin",
    "absolute_margin",
    "pessimistic_share",
    "pessimistic_agreement",
    "pessimistic_margin",
    "premature_share",
    "chosen_logp",
    "rejected_logp",
    "chosen_tokens",
    "rejected_tokens",
    "unweighted_loss",
    "weight",
    "reward_weight",
    "length_weight",
    "expert_load",
    "reply_tokens",
    "reply_stopped",
    "pairs",
    "pairs_per_second",
    "tokens_per_second",
    "mfu",
    "slowest_rank",
    "slowest_rank_ratio",
    "peak_memory",
)
# These are averaged over the pairs in which the reference prefers the rejected response, which HyPO calls pessimistic.
OVER_PESSIMISTIC_PAIRS = ("pessimistic_agreement", "pessimistic_margin")
_OVER_DESIRABLE, _OVER_UNDESIRABLE = ("chosen_logp", "chosen_tokens"), ("rejected_logp", "rejected_tokens")
_ROUNDING = 4  # units in the last place, by which a log-probability may differ between two packings
_BY_SOURCE = ("pairs", "loss", "unweighted_loss", "agreement", "reward_accuracy", "absolute_margin")


def pair_metrics(method: Method, scores: PairScores) -> Columns:
    """Returns each metric's value for each pair. Only ``loss`` has a gradient."""
    columns = {"loss": method.loss(scores)}
    method.require_per_pair("loss", columns["loss"], scores)
    with torch.no_grad():
        method_metrics = method.metrics(scores)
        for name, column in method_metrics.items():
            method.require_per_pair(f"metrics()[{name!r}]", column, scores)
        columns |= {
            "pairs": torch.ones_like(scores.chosen_tokens),
            "non_finite": ~columns["loss"].isfinite(),
            "chosen_logp": scores.policy_chosen.detach(),
            "chosen_tokens": scores.chosen_tokens,
        }
        if scores.desirable is not None:
            return columns | _unpaired_metrics(method, scores) | method_metrics
        if not method.needs.rejected:
            return columns | method_metrics
        policy_margin = scores.policy_margin(method.average_log_probs)
        columns |= {
            "non_finite": columns["non_finite"] | ~policy_margin.isfinite(),
            "agreement": policy_margin > 0,
            "absolute_margin": policy_margin,
            "rejected_logp": scores.policy_rejected.detach(),
            "rejected_tokens": scores.rejected_tokens,
        }
        if scores.reference_chosen is not None:
            reference_margin = scores.reference_margin(method.average_log_probs)
            is_pessimistic = reference_margin < 0
            beats_reference = policy_margin - reference_margin > _rounding_error(method, scores)
            columns |= {
                "non_finite": columns["non_finite"] | ~reference_margin.isfinite(),
                "reward_accuracy": beats_reference,
                "reward_margin": method.reward_margin(scores),
                "pessimistic_share": is_pessimistic,
                "pessimistic_agreement": is_pessimistic & (policy_margin > 0),
                "pessimistic_margin": policy_margin * is_pessimistic,
                "premature_share": beats_reference & (policy_margin < 0),
            }
        return columns | method_metrics


def _unpaired_metrics(method: Method, scores: PairScores) -> Columns:
    """Returns the metrics of unpaired feedback. Desirable responses count as chosen, and the others as rejected."""
    is_desirable, logp, tokens = scores.need("desirable") > 0, scores.policy_chosen.detach(), scores.chosen_tokens
    gain = scores.label_sign() * scores.log_ratios(method.average_log_probs)[0]
    rounding_error = _ROUNDING * torch.finfo(logp.dtype).eps * logp.abs() / (tokens if method.average_log_probs else 1)
    return {
        "non_finite": ~gain.isfinite(),
        "desirable_share": is_desirable,
        "chosen_logp": logp * is_desirable,
        "chosen_tokens": tokens * is_desirable,
        "rejected_logp": logp * ~is_desirable,
        "rejected_tokens": tokens * ~is_desirable,
        "reward_accuracy": gain > rounding_error,
        "reward_margin": method.beta * gain,
    }


def by_source(columns: Columns, sources: Tensor, names: Sequence[str]) -> Columns:
    """Returns a column METRIC/SOURCE for each data source, which is 0 for the pairs of other sources.

    ``sources``, ``[pairs]``, holds each pair's index into ``names``.
    """
    is_from = sources == torch.arange(len(names), device=sources.device)[:, None]  # [sources, pairs]
    tables = {metric: columns[metric].detach() * is_from for metric in _BY_SOURCE if metric in columns}
    return {f"{metric}/{name}": table[row] for metric, table in tables.items() for row, name in enumerate(names)}


def pair_scores(
    sums: Tensor, tokens: Tensor, reference: Tensor | None, rewards: Tensor, mismatched: float | None = None
) -> PairScores:
    """Builds `PairScores` from tensors of ``[pairs, 2]``, with the chosen response first.

    ``sums`` and ``reference`` have a third dimension, for `Head`'s rows: the log-probability and then any entropy.
    """
    sides = {"policy_{}": sums[..., 0], "{}_tokens": tokens, "{}_reward": rewards}
    if reference is not None:
        sides |= {"reference_{}": reference[..., 0], "{}_entropy": reference[..., 1] / tokens}
    scores = PairScores.from_sides(sides)
    if mismatched is None:
        return scores
    return replace(scores, mismatched_log_ratio=sums.new_full((len(sums),), mismatched))


def _rounding_error(method: Method, scores: PairScores) -> Tensor:
    """Returns how far rounding alone can move each margin, so that a change of packing does not count as a gain."""
    chosen, rejected = scores.policy_chosen.abs(), scores.policy_rejected.abs()
    if method.average_log_probs:
        chosen, rejected = chosen / scores.chosen_tokens, rejected / scores.rejected_tokens
    return _ROUNDING * torch.finfo(chosen.dtype).eps * (chosen + rejected)


def no_scores(device: torch.device, with_reference: bool) -> PairScores:
    """Returns the scores of zero pairs. Their metrics tell a rank without scores which columns to all-reduce."""
    sums = torch.empty(0, 2, 2, device=device)
    return pair_scores(sums, sums[..., 0], sums if with_reference else None, sums[..., 0], 0.0)


def global_sums(batches: Sequence[Mapping[str, Tensor]], groups: Iterable[Group]) -> dict[str, float]:
    """Sums each column over ``batches``, and over the ranks of each process group in turn.

    Pass the data-parallel and the pipeline group: stages before the last add nothing, and so receive its sums.
    """
    columns = {name: torch.cat([batch[name].detach() for batch in batches]) for name in batches[0]}
    groups = list(groups)
    sums: dict[str, float] = {}
    for dtype in (torch.float32, torch.int64):
        names = [name for name, column in columns.items() if column.is_floating_point() == dtype.is_floating_point]
        totals = torch.stack([columns[name].sum(dtype=dtype) for name in names])
        for group in groups:
            all_reduce(totals, group)
        sums.update(zip(names, totals.tolist(), strict=True))
    return sums


def global_totals(
    batches: Sequence[Columns], indices: Sequence[Sequence[int]], groups: Sequence[Group]
) -> tuple[dict[str, float], int | None]:
    """Returns `global_sums`, and the index of a pair on any rank whose score is not finite, or None.

    ``batches[0]`` holds the metrics of zero pairs, and ``indices[i]`` holds the pair indices of ``batches[i + 1]``.
    """
    sums = global_sums(batches, groups)
    if not sums["non_finite"]:
        return sums, None
    failed = []
    for batch_indices, batch in zip(indices, batches[1:], strict=False):
        flags = batch["non_finite"].tolist()
        failed += [int(index) for index, is_non_finite in zip(batch_indices, flags, strict=True) if is_non_finite]
    return sums, global_max(max(failed, default=0), batches[0]["loss"].device, groups)


class Diverged(UserError):
    """Training has made a score or a gradient that is not finite. All ranks raise it together."""


def not_finite(place: str, step: int) -> UserError:
    """Returns the error for a pair with a NaN or infinite score. ``place`` says where the pair is in the data."""
    kind = Diverged if step else UserError  # Before any update, the fault is in the model or the row.
    return kind(
        f"{place} has a score that is not finite after step {step}, so the run stops before another update. "
        "Check the row and the model's weights, or lower the learning rate."
    )


def check_norm(norm: float, step: int) -> float:
    """Returns the gradient norm, or raises if it is not finite."""
    if not math.isfinite(norm):
        kind = Diverged if step > 1 else UserError
        raise kind(f"The gradient of step {step} is not finite, so it is not applied. Lower the learning rate.")
    return norm


def means(sums: Mapping[str, float]) -> Metrics:
    """Turns the sums of any number of steps into means. A metric that applies to no pair is None."""
    metrics: Metrics = dict.fromkeys(METRICS)
    counts = dict.fromkeys(OVER_PESSIMISTIC_PAIRS, sums.get("pessimistic_share", 0))
    if "desirable_share" in sums:
        counts |= dict.fromkeys(_OVER_DESIRABLE, sums["desirable_share"])
        counts |= dict.fromkeys(_OVER_UNDESIRABLE, sums["pairs"] - sums["desirable_share"])
    for name, total in sums.items():
        metric, _, source = name.partition("/")
        if metric == "pairs":
            metrics[name] = total
            continue
        count = sums.get(f"pairs/{source}", counts.get(name, sums["pairs"]))
        metrics[name] = total / count if count else None
    del metrics["non_finite"]
    return metrics


def metrics_of(method: Method, scores: PairScores) -> Metrics:
    """Returns the mean metrics of ``scores``, without any communication."""
    return means(global_sums([pair_metrics(method, scores)], []))


def summary(metrics: Mapping[str, float | None]) -> str:
    """Formats the main metrics as one line for the console."""
    names = ("loss", "unweighted_loss", "reward_accuracy", "agreement", "reward_margin")
    shown = [f"{name} {metrics[name]:.4f}" for name in names if metrics.get(name) is not None]
    return f"{', '.join(shown)} ({metrics['pairs']:.0f} pairs)"


def comparison(before: Metrics, after: Metrics) -> str:
    """Formats the main held-out metrics before and after training as a table."""
    names = ("loss", "unweighted_loss", "reward_accuracy", "reward_margin", "agreement", "absolute_margin")
    rows = [name for name in (*names, "chosen_logp", "rejected_logp") if None not in (before[name], after[name])]
    title = f"Held out ({after['pairs']:.0f} pairs)"
    lines = (f"{name:24}{before[name]:12.4f}{after[name]:12.4f}" for name in rows)
    return "\n".join([f"{title:24}{'before':>12}{'after':>12}", *lines])
