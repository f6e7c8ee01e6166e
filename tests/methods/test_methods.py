"""loss_values.json was computed in float64 by the code of each method's authors, which each case names."""

import json
import math
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_mwpo import PairScores, UserError, make_method
from nemo_mwpo.methods import method_names

VALUES = json.loads((Path(__file__).parent / "loss_values.json").read_text())


def scores(dtype=torch.float64, **changes):
    columns = {name: torch.tensor(values, dtype=dtype) for name, values in VALUES["pairs"].items()}
    return PairScores(**{name: column.requires_grad_() for name, column in (columns | changes).items()})


def one_pair(policy, reference, chosen_tokens=4, rejected_tokens=4, **more):
    """A pair with these two margins."""
    return PairScores(
        policy_chosen=torch.tensor([-8.0 + policy], dtype=torch.float64, requires_grad=True),
        policy_rejected=[-8.0],
        reference_chosen=[-8.0 + reference],
        reference_rejected=[-8.0],
        chosen_tokens=[chosen_tokens],
        rejected_tokens=[rejected_tokens],
        **more,
    )


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("case", VALUES["cases"], ids=lambda case: f"{case['method']} {case['settings']}")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_losses_and_gradients_are_the_authors(case, dtype, tolerance):
    pairs = scores(dtype)
    loss = make_method(case["method"], **case["settings"]).loss(pairs)
    gradients = torch.autograd.grad(loss.sum(), [pairs.policy_chosen, pairs.policy_rejected])
    for found, name in zip((loss, *gradients), ("loss", "grad_chosen", "grad_rejected"), strict=True):
        assert found.tolist() == pytest.approx(case[name], rel=tolerance, abs=tolerance), name


def test_hypo_mwpo_weights_by_the_unclamped_margin():
    pair = one_pair(policy=-2, reference=-7, chosen_tokens=10, rejected_tokens=60)
    weight = sigmoid(0.1 * 5) ** 0.6 * sigmoid(0.01 * 50) ** 0.4
    loss = make_method("hypo_mwpo", margin=1).loss(pair)
    assert loss.item() == pytest.approx(-weight * math.log(sigmoid(0.1 * (-2 - 0 - 1))))
    assert torch.autograd.grad(loss, pair.policy_chosen)[0].item() == pytest.approx(-weight * 0.1 * sigmoid(0.3))


def smoothed(logit):
    return -0.8 * math.log(sigmoid(logit)) - 0.2 * math.log(sigmoid(-logit))


WEIGHT = sigmoid(0.4) ** 0.6 * sigmoid(0.02) ** 0.4
ODDS_RATIO = (math.exp(2.5) - 1) / (math.exp(2) - 1)  # rejected over chosen
BY_HAND = [
    # For log π = (−5, −8), log ρ = (−9, −8), 2 and 4 tokens: Δθ = 3, Δref = −1, NLL = 2.5, q = (4, 0)
    ("cpo", {}, {}, -math.log(sigmoid(0.3)) + 2.5, -0.1 * sigmoid(-0.3) - 0.5),
    ("slic", {}, {}, 0 + 2.5, 0 - 0.5),
    ("slic", {"margin": 5, "sft_weight": 0}, {}, 2, -1),
    ("sft", {}, {}, 2.5, -0.5),
    ("orpo", {}, {}, 2.5 + 0.1 * math.log(1 + ODDS_RATIO), -0.5 - 0.05 / (1 + 1 / ODDS_RATIO) / (1 - math.exp(-2.5))),
    ("dpo", {"label_smoothing": 0.2}, {}, smoothed(0.4), 0.1 * (sigmoid(0.4) - 0.8)),
    ("tr_dpo", {"label_smoothing": 0.2}, {}, smoothed(0.4), 0.1 * (sigmoid(0.4) - 0.8)),
    ("hypo", {"label_smoothing": 0.2}, {}, smoothed(0.3), 0.1 * (sigmoid(0.3) - 0.8)),
    ("mwpo", {"label_smoothing": 0.2, "beta": 0.1}, {}, WEIGHT * smoothed(0.4), WEIGHT * 0.1 * (sigmoid(0.4) - 0.8)),
    ("hypo_mwpo", {"label_smoothing": 0.2}, {}, WEIGHT * smoothed(0.3), WEIGHT * 0.1 * (sigmoid(0.3) - 0.8)),
    ("tr_dpo", {}, {}, -math.log(sigmoid(0.4)), -0.1 * sigmoid(-0.4)),
    (
        "focalpo",
        {"gamma": 2},
        {},
        -(sigmoid(0.4) ** 2) * math.log(sigmoid(0.4)),
        -0.1 * sigmoid(0.4) ** 2 * sigmoid(-0.4) * (2 * math.log(sigmoid(0.4)) + 1),
    ),
    (
        "kto",
        {},
        {"mismatched_log_ratio": [1.0]},
        (sigmoid(-0.3) + sigmoid(-0.1)) / 2,
        -sigmoid(0.3) * sigmoid(-0.3) / 20,
    ),
    (
        "kto",
        {"desirable_weight": 2, "undesirable_weight": 3},
        {"mismatched_log_ratio": [1.0]},
        (2 * sigmoid(-0.3) + 3 * sigmoid(-0.1)) / 2,
        -sigmoid(0.3) * sigmoid(-0.3) / 10,
    ),
    ("apo_zero", {}, {}, sigmoid(-0.4) + 0.5, -sigmoid(0.4) * sigmoid(-0.4) / 10),
    ("kto", {}, {"mismatched_log_ratio": [-7.0]}, (sigmoid(-0.4) + 0.5) / 2, -sigmoid(0.4) * sigmoid(-0.4) / 20),
    (
        "rainbowpo",  # Per token Δθ = −0.5 and Δref = −2.5, so the gap is 0.05. H = exp(−2), so φ = 0.58.
        {},
        {"chosen_entropy": [0.1], "rejected_entropy": [2 * math.exp(-2) - 0.1]},
        -math.log(sigmoid(0.29)),
        -5.8 / 2 * sigmoid(-0.29),
    ),
]


@pytest.mark.parametrize(("name", "settings", "more", "loss", "slope"), BY_HAND)
def test_values_by_hand(name, settings, more, loss, slope):
    pair = one_pair(3, -1, chosen_tokens=2, **more)
    found = make_method(name, **settings).loss(pair)
    assert (found.item(), torch.autograd.grad(found, pair.policy_chosen)[0].item()) == pytest.approx((loss, slope))


@pytest.mark.parametrize("name", method_names())
def test_a_method_needs_a_reference_if_and_only_if_it_says_so(name):
    method, pair = make_method(name), one_pair(1, 1, chosen_reward=[1], rejected_reward=[0])
    pair.reference_chosen = pair.reference_rejected = None
    with pytest.raises(UserError, match="needs reference_chosen") if method.needs.reference else nullcontext():
        assert method.loss(pair).isfinite()


@pytest.mark.parametrize("name", [name for name in method_names() if name != "sft"])
def test_sft_weight_adds_the_chosen_loss_per_token(name):
    pairs = scores(**dict.fromkeys(["chosen_entropy", "rejected_entropy", "mismatched_log_ratio"], torch.ones(16) / 4))
    added = make_method(name, sft_weight=0.5).loss(pairs) - make_method(name, sft_weight=0).loss(pairs)
    torch.testing.assert_close(added, -0.5 * pairs.policy_chosen / pairs.chosen_tokens)


@given(st.floats(-1e4, 1e4), st.floats(0, 1e4))
def test_hypo_is_dpo_where_the_reference_is_right(policy, reference):
    pair = one_pair(policy, reference)
    torch.testing.assert_close(make_method("hypo").loss(pair), make_method("dpo").loss(pair))


@given(st.floats(-1e5, 1e5), st.floats(-1e5, 1e5), st.integers(1, 10**5), st.integers(1, 10**5), st.floats(0, 1))
def test_extreme_margins_stay_finite(policy, reference, chosen, rejected, alpha):
    pair = one_pair(policy, reference, chosen, rejected)
    loss = make_method("hypo_mwpo", alpha=alpha, smoothing=0.1).loss(pair)
    assert loss.isfinite() and loss >= 0
    assert torch.autograd.grad(loss, pair.policy_chosen)[0] <= 0


@pytest.mark.parametrize("chosen", [1e-7, 0.0, -1e-30, -1e-7, -1.0, -1e4])
def test_orpo_stays_finite_and_pushes_the_right_way_where_a_response_is_certain(chosen):
    policy = torch.tensor([[chosen, rejected] for rejected in (1e-7, 0.0, -1e-30, -1e-7)], requires_grad=True)
    loss = make_method("orpo").loss(PairScores.from_sides({"policy_{}": policy, "{}_tokens": torch.ones(4, 2)}))
    (gradient,) = torch.autograd.grad(loss.sum(), policy)
    assert loss.isfinite().all() and gradient.isfinite().all()
    assert (gradient[:, 0] < 0).all() and (gradient[:, 1] > 1e4).all()


def test_half_precision_scores_are_computed_in_float32():
    assert make_method("mwpo").loss(scores(torch.bfloat16)).dtype == torch.float32


def test_the_reference_gets_no_gradient():
    assert not scores().reference_chosen.requires_grad


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("MWPO", {}, "Did you mean 'mwpo'"),
        ("mwpo", {"alfa": 1}, "Did you mean 'alpha'"),
        ("dpo", {"beta": 0}, "positive"),
        ("slic", {"beta": 0.1}, "no setting 'beta'"),
        ("orpo", {"average_log_probs": False}, "no setting 'average_log_probs'"),
        ("sft", {"sft_weight": 1}, "no setting 'sft_weight'"),
        ("focalpo", {"label_smoothing": 0.1}, "no setting 'label_smoothing'"),
        ("hypo", {"label_smoothing": 0.5}, "below 0.5"),
        ("dpo", {"label_smoothing": -0.1}, "at least 0"),
        ("tr_dpo", {"sync_steps": 0}, "at least 1"),
        ("dpo", {"beta": "high"}, "finite number"),
        ("dpo", {"beta": math.nan}, "finite number"),
        ("dpo", {"beta": True}, "finite number"),
        ("hypo", {"average_log_probs": "no"}, "true or false"),
        ("hypo_mwpo", {"smoothing": -1}, "at least 0"),
        ("hypo_mwpo", {"alpha": 1.5}, "between 0 and 1"),
    ],
)
def test_wrong_settings(name, settings, message):
    with pytest.raises(UserError, match=message):
        make_method(name, **settings)


def test_missing_or_misshapen_scores():
    with pytest.raises(UserError, match="needs chosen_reward"):
        make_method("rpo_sq").loss(one_pair(1, 1))
    with pytest.raises(UserError, match="one value per pair"):
        scores(chosen_tokens=torch.ones(16, 1))
