"""Gets every sample of every prompt from a local or a served model, and keeps each reply as it arrives."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Protocol

from nemo_mwpo.cache import cache_dir, digest_of
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.files import PLAIN_TEXT, prompt_key
from nemo_mwpo.replies.generating.prompts import Prompt
from nemo_mwpo.replies.generating.sampling import Sampling
from nemo_mwpo.replies.journal import Journal


@dataclass(frozen=True)
class Request:
    """One sample of one prompt."""

    prompt: Prompt
    sample: int
    seed: int  # of 96 bits, from the user's seed, the prompt and the sample's number alone


class Generator(Protocol):
    """A model that writes replies: on this machine's devices, or behind an endpoint."""

    name: str

    def read_prompts(self, name: str) -> list[Prompt]:
        """Returns the distinct prompts in the data ``name``, and says which rows were left out."""

    def identity(self) -> object:
        """Returns all that a reply depends on, besides its request and the `Sampling`."""

    def generate(self, requests: Mapping[str, Request], sampling: Sampling, journal: Journal) -> Counter[str]:
        """Adds each request's reply columns to ``journal``, under its key. Counts those that got none, by reason."""


@contextmanager
def replies_to(
    prompts: Sequence[Prompt], generator: Generator, sampling: Sampling, target: Path
) -> Iterator[list[Json]]:
    """Yields the rows of the file of replies, for the block to write to ``target``.

    Until then they are in a journal in the cache, from which the same call goes on after a kill.
    """
    key = digest_of(generator.identity(), vars(sampling), target.absolute())
    journal = Journal(cache_dir() / "replies" / f"{key}.jsonl")
    requests = [
        (digest_of(request.seed, request.prompt.tokens, request.prompt.row.get(PLAIN_TEXT)), request)
        for request in _requests(prompts, sampling)
    ]
    new = {key: request for key, request in requests if key not in journal.entries}
    if known := sum(key not in new for key, _ in requests):
        say(f"{known:,} of {len(requests):,} replies are from before.")
    failures = generator.generate(new, sampling, journal) if new else Counter()
    rows = [
        request.prompt.row | {"generator": generator.name} | _sample_column(request, sampling) | journal.entries[key]
        for key, request in requests
        if key in journal.entries
    ]
    if not rows:
        raise UserError(f"No request got a reply: {failures.most_common(1)[0][0]}.")
    for reason, count in failures.most_common():
        say(f"{count:,} replies are missing: {reason}")
    yield rows
    if failures:
        say("The same command asks only for those that are missing.")
    else:
        journal.path.unlink(missing_ok=True)


def describe_replies(rows: Sequence[Json]) -> str:
    counted = [row["tokens"] for row in rows if row["tokens"] is not None]
    tokens = f"{fmean(counted):.1f} tokens and " if counted else ""
    characters, cut = fmean(len(row["output"]) for row in rows), sum(not row["stopped"] for row in rows)
    return f"{len(rows):,} replies of {tokens}{characters:.0f} characters on average; {cut:,} did not stop."


def _requests(prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[Request]:
    for prompt in prompts:
        key = prompt_key(prompt.row)
        for sample in range(sampling.samples):
            yield Request(prompt, sample, int(digest_of(sampling.seed, key, sample), 16))


def _sample_column(request: Request, sampling: Sampling) -> Json:
    return {"sample": request.sample} if sampling.samples > 1 else {}
