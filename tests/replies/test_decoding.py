import pytest
import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopPLogitsWarper

from nemo_mwpo.replies.generating import kv_cache
from nemo_mwpo.replies.generating.decoding import Decoder, Generation
from nemo_mwpo.replies.generating.devices import finished_replies
from nemo_mwpo.replies.generating.sampling import Sampling
from nemo_mwpo.replies.pretrained import HAS_TRANSFORMERS_5
from tests.replies.conftest import alone
from tests.support import tiny

GREEDY, SAMPLED = Sampling(12), Sampling(12, samples=3, temperature=0.8, top_p=0.95)
STOPS = set(range(0, 320, 9))
needs_transformers_5 = pytest.mark.skipif(not HAS_TRANSFORMERS_5, reason="Under transformers 4, no cache is carried.")


def decode(model, prompts, sampling, stops=STOPS, context=24, batch_size=7):
    """The tokens of each prompt's samples, and whether they stopped."""
    repeated = [prompt for prompt in prompts for _ in range(sampling.samples)]
    limit = sampling.max_new_tokens
    replies = [Generation(prompt, min(limit, context - len(prompt)), seed) for seed, prompt in enumerate(repeated)]
    decoder = Decoder(model, sampling, stops, context)
    finished = list(finished_replies(lambda device: decoder.extend, replies, batch_size, 1))
    assert sum(map(len, finished)) == len(replies)
    return [(reply.tokens, reply.stopped) for reply in replies]


def decode_alone(model, prompts, sampling, stops=STOPS, context=24):
    def reply(seed, prompt):
        limit = min(sampling.max_new_tokens, context - len(prompt))
        return alone(model, prompt, stops, limit, lambda logits, at: sampling.draw(logits[None], [(seed, at)]))

    return [reply(*both) for both in enumerate(prompt for prompt in prompts for _ in range(sampling.samples))]


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, 300, (length,), generator=generator).tolist() for length in lengths]


def passes(model):
    """Fills with the shape of each forward pass's input."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_a_reply_does_not_depend_on_its_batch(tmp_path, monkeypatch, family, sampling):
    monkeypatch.setattr(kv_cache, "_SPARE_TOKENS", 2)
    folder = tiny.save_model(tmp_path, family, max_position_embeddings=24, tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.generation_config.repetition_penalty, model.generation_config.do_sample = 5.0, True
    prompts = random_prompts(1, 2, 2, 3, 5, 5, 8, 9, 13, 19, 22, 23)
    wanted = decode_alone(model, prompts, sampling)
    assert {stopped for _, stopped in wanted} == {True, False}
    assert decode(model, prompts, sampling) == wanted


@needs_transformers_5
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "qwen3_5", "recurrent_gemma"])
def test_windows_and_recurrent_states_follow_their_rows(kind):
    from tests.support import any_model

    model, prompts = any_model.build(kind), random_prompts(9, 9)
    assert decode(model, prompts, SAMPLED) == decode_alone(model, prompts, SAMPLED)


@needs_transformers_5
def test_a_prompt_is_computed_once_and_a_finished_reply_leaves_its_batch(llama):
    model = AutoModelForCausalLM.from_pretrained(llama)
    shapes = passes(model)
    replies = decode(model, random_prompts(9, 7), Sampling(12, samples=4, temperature=1.0), batch_size=8)
    assert len({len(tokens) for tokens, _ in replies}) > 2
    assert shapes[0] == (2, 9)
    assert shapes[1:] == [(sum(len(tokens) >= step for tokens, _ in replies), 1) for step in range(1, len(shapes))]


def test_the_last_replies_of_several_batches_are_finished_together(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path))
    shapes = passes(model)
    replies = [Generation([5 + number], 60 if number % 16 == 0 else 20) for number in range(32)]
    decoder = Decoder(model, GREEDY, (), 128)
    assert [len(batch) for batch in finished_replies(lambda device: decoder.extend, replies, 16, 1)] == [15, 15, 2]
    assert [rows for rows, _ in shapes] == [16] * 40 + [2] * 40


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.7, 0.95), (1.5, 0.3)])
def test_tokens_follow_the_distribution_that_transformers_samples_from(temperature, top_p):
    draws = 20_000
    logits = 1.2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))  # two blocks and a part of one
    warped = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits))
    expected = draws * warped.softmax(-1)[0].double()
    tokens = Sampling(1, 1, temperature, top_p).draw(logits.expand(draws, -1), [(seed, 0) for seed in range(draws)])
    assert_counts_fit(tokens.bincount(minlength=600), expected)


def test_whole_replies_follow_the_models_distribution(tmp_path):
    """Two tokens each, so that the second must be independent of the first's random numbers."""
    model, draws = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, initializer_range=0.5)), 4000
    with torch.no_grad():
        logits = model(torch.tensor([[5, 6, first] for first in range(320)])).logits.double()
    expected = draws * (logits[0, 1].softmax(-1)[:, None] * logits[:, 2].softmax(-1)).flatten()
    replies = decode(model, [[5, 6]], Sampling(2, draws, 1.0), stops=(), batch_size=draws)
    counts = torch.tensor([first * 320 + second for (first, second), _ in replies]).bincount(minlength=320**2)
    assert_counts_fit(counts, expected)


def assert_counts_fit(counts, expected):
    """Pearson's test, within four standard deviations. The rare outcomes are pooled."""
    assert not counts[expected == 0].any()
    is_common = expected >= 10
    counts, expected = (torch.cat([x[is_common], x[~is_common].sum()[None]]) for x in (counts, expected))
    statistic, freedom = ((counts - expected) ** 2 / expected.clamp(min=1e-9)).sum(), len(counts) - 1
    assert freedom > 5 and abs(statistic - freedom) < 4 * (2 * freedom) ** 0.5
