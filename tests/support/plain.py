"""The answer to compare with: transformers in one process, one response at a time. It uses none of our code."""

import copy
import math
from statistics import mean

import pytest
import torch
from torch.distributions import Bernoulli, kl_divergence
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

from tests.support import chats, tiny

TOLERANCE = 1e-5
WITHOUT_REFERENCE = ("simpo", "cpo", "slic", "orpo")
SYNC_STEPS = 2


def load(folder):
    """In transformers 5.17, the default attention leaves out Gemma 2's soft cap."""
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float().eval()


def next_token_log_probs(model, prompt, response):
    """Before each scored token. One of ``response`` that is only context stands as ``~id``."""
    ids = [token if token >= 0 else ~token for token in prompt + response]
    return model(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1][torch.tensor(response) >= 0].log_softmax(-1)


def scored(response):
    return [token for token in response if token >= 0]


def log_prob(model, prompt, response):
    return next_token_log_probs(model, prompt, response).gather(1, torch.tensor(scored(response))[:, None]).sum()


def tokens_of(row):
    if "expected" in row:
        return list(map(chats.tokens, row["expected"]))
    return [tiny.tokenizer().encode(row[key]) for key in ("prompt", "chosen_response", "rejected_response")]


@torch.no_grad()
def contextual_scale(reference, prompt, responses):
    tables = [next_token_log_probs(reference, prompt, response) for response in responses]
    return -0.29 * math.log(mean(-(x.exp() * x).sum(1).mean().item() / math.log(x.size(1)) for x in tables))


@torch.no_grad()
def divergence(policy, reference, rows, limit):
    """KTO's k. Each prompt gets the next row's responses, cut to ``limit`` tokens in all."""
    pairs = [tokens_of(row) for row in rows]
    crossed = [
        (p, r[: limit - len(p)]) for (p, *_), (_, *rs) in zip(pairs, pairs[1:] + pairs[:1], strict=True) for r in rs
    ]
    ratios = [(log_prob(policy, *pair) - log_prob(reference, *pair)).item() for pair in crossed]
    return max(0, mean(ratios)) if len(rows) > 1 else 0


def sft_values(policy, row):
    """The loss is transformers' own, from labels."""
    prompt, chosen, *_ = tokens_of(row)
    ids = torch.tensor([[token if token >= 0 else ~token for token in prompt + chosen]])
    labels = torch.tensor([[-100] * len(prompt) + [token if token >= 0 else -100 for token in chosen]])
    loss, tokens = policy(ids, labels=labels).loss, len(scored(chosen))
    absent = ("agreement", "absolute_margin", "rejected_logp", "rejected_tokens", "reward_accuracy", "reward_margin")
    return {"loss": loss, "chosen_logp": -loss * tokens, "chosen_tokens": tokens} | dict.fromkeys(absent)


def pair_values(policy, reference, row, method, beta, k):
    """With each method's default settings, but for ``beta``."""
    if method == "sft":
        return sft_values(policy, row)
    prompt, chosen, rejected = tokens_of(row)
    sums = [log_prob(policy, prompt, side) for side in (chosen, rejected)]
    lengths = len(scored(chosen)), len(scored(rejected))
    sizes = lengths if method in ("simpo", "orpo", "rainbowpo") else (1, 1)
    with torch.no_grad():
        fixed = [log_prob(reference, prompt, side) for side in (chosen, rejected)]
    margin, reference_margin = (x[0] / sizes[0] - x[1] / sizes[1] for x in (sums, fixed))
    z, nll = beta * (margin - reference_margin), -sums[0] / lengths[0]
    target = torch.tensor(row["chosen_reward"] - row["rejected_reward"])

    def kl(p, q):
        return kl_divergence(Bernoulli(logits=p), Bernoulli(logits=q))

    losses = {
        "dpo": lambda: -logsigmoid(z),
        "hypo": lambda: -logsigmoid(beta * (margin - reference_margin.clamp(min=0))),
        "simpo": lambda: -logsigmoid(beta * (margin - 0.25)),
        "cpo": lambda: nll - logsigmoid(beta * margin),
        "slic": lambda: nll + (1 - margin).clamp(min=0),
        "orpo": lambda: nll - beta * logsigmoid((-nll).exp().logit() - (sums[1] / lengths[1]).exp().logit()),
        "focalpo": lambda: -(z.sigmoid() ** 0.05) * logsigmoid(z),
        "kto": lambda: (
            1 - ((beta * (sums[0] - fixed[0] - k)).sigmoid() + (beta * (k - sums[1] + fixed[1])).sigmoid()) / 2
        ),
        "rainbowpo": lambda: (
            -logsigmoid(
                beta * contextual_scale(reference, prompt, (chosen, rejected)) * (margin - reference_margin / 4 - 0.075)
            )
        ),
        "ipo": lambda: (margin - reference_margin - 0.5 / beta) ** 2,
        "rpo_sq": lambda: (z - target) ** 2,
        "rpo_bwd_kl": lambda: kl(target, z),
        "rpo_fwd_kl": lambda: kl(z, target),
    }
    pessimistic = bool(reference_margin < 0)
    # On some CPUs, the same weights round differently with and without a gradient.
    has_gained = margin - reference_margin > 4 * torch.finfo().eps * -(sums[0] / sizes[0] + sums[1] / sizes[1])
    against_reference = {
        "reward_accuracy": has_gained,
        "reward_margin": z,
        "pessimistic_share": pessimistic,
        "pessimistic_agreement": margin > 0 if pessimistic else None,
        "pessimistic_margin": margin if pessimistic else None,
        "premature_share": has_gained and margin < 0,
    }
    values = {
        "loss": losses[{"mwpo": "dpo", "tr_dpo": "dpo", "hypo_mwpo": "hypo"}.get(method, method)](),
        "agreement": margin > 0,
        "absolute_margin": margin,
        "chosen_logp": sums[0],
        "rejected_logp": sums[1],
        "chosen_tokens": lengths[0],
        "rejected_tokens": lengths[1],
        **(dict.fromkeys(against_reference) if method in WITHOUT_REFERENCE else against_reference),
    } | dict.fromkeys(["unweighted_loss", "weight", "reward_weight", "length_weight"])
    if "mwpo" in method:
        reward, length = z.detach().sigmoid(), torch.tensor(0.01 * (lengths[1] - lengths[0])).sigmoid()
        weight = reward**0.6 * length**0.4
        values |= {
            "unweighted_loss": values["loss"],
            "weight": weight,
            "reward_weight": reward,
            "length_weight": length,
        }
        values["loss"] = weight * values["loss"]
    return values


def evaluate(policy, reference, rows, method, beta, whole_set=None):
    """The mean loss, with its graph, and the metrics."""
    limit = max(len(p) + max(map(len, sides)) for p, *sides in map(tokens_of, whole_set or rows))
    k = divergence(policy, reference, rows, limit) if method == "kto" else None
    pairs = [pair_values(policy, reference, row, method, beta, k) for row in rows]
    metrics = {"pairs": len(rows)}
    for name in pairs[0]:
        values = [torch.as_tensor(pair[name]).item() for pair in pairs if pair[name] is not None]
        metrics[name] = mean(map(float, values)) if values else None
    return sum(pair["loss"] for pair in pairs) / len(pairs), metrics


def train(folder, batches, validation, method, beta, optimizer, reference=None):
    """The trained model, each step's metrics, and those of validation at the end."""
    policy = load(folder)
    reference = load(reference) if reference else copy.deepcopy(policy)
    optimizer, steps = optimizer(policy), []
    for done, rows in enumerate(batches):
        if method == "tr_dpo" and done and done % SYNC_STEPS == 0:
            for old, new in zip(reference.parameters(), policy.parameters(), strict=True):
                old.data = 0.6 * new.data + 0.4 * old.data
        optimizer.zero_grad()
        loss, metrics = evaluate(policy, reference, rows, method, beta, [row for x in batches for row in x])
        loss.backward()
        norm = torch.cat([parameter.grad.flatten() for parameter in policy.parameters()]).norm().item()
        steps.append(metrics | {"grad_norm": norm})
        optimizer.step()
    return policy, steps, evaluate(policy, reference, validation, method, beta)[1]


def assert_metrics(found, expected, skip=(), tolerance=TOLERANCE):
    for name, value in expected.items():
        if name not in skip:
            # A margin is a difference of sums of some hundreds, which float32 itself rounds by more than 1e-5.
            rounding = 3e-7 * abs(expected["chosen_logp"]) if name in ("absolute_margin", "pessimistic_margin") else 0
            near = value if value is None else pytest.approx(value, rel=tolerance, abs=tolerance + rounding)
            assert found[name] == near, f"{name}: {found[name]} for {value}"


def assert_same_gradients(start, found, expected, lr):
    """After plain SGD, a weight's change is the learning rate times the sum of its gradients."""
    torch.testing.assert_close(dict(found.named_buffers()), dict(start.named_buffers()))
    start, found, expected = (dict(model.named_parameters()) for model in (start, found, expected))
    for name in start:
        gradient = (start[name] - expected[name]) / lr
        assert gradient.abs().max() > 10 * TOLERANCE, f"{name} hardly moved, so this would prove nothing"
        tolerance = TOLERANCE * max(1, gradient.abs().max().item())
        torch.testing.assert_close((start[name] - found[name]) / lr, gradient, rtol=0, atol=tolerance)
