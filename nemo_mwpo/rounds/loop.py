"""``rounds``, from top to bottom. A stage whose file exists is skipped, so the same command resumes at any point."""

from functools import cached_property
from pathlib import Path
from statistics import fmean

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cache import digest_of
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import say
from nemo_mwpo.engine.input_loading import open_models
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hub.files import ModelFiles
from nemo_mwpo.replies.files import check_target, prompt_key, read_replies, write_rows
from nemo_mwpo.replies.generating.local import LocalModel
from nemo_mwpo.replies.generating.prompts import Prompt
from nemo_mwpo.replies.generating.replying import describe_replies, replies_to
from nemo_mwpo.replies.rewards.choice import local_reward
from nemo_mwpo.replies.rewards.function import RewardFunction
from nemo_mwpo.replies.rewards.ranking import Ranking, describe, rank
from nemo_mwpo.rounds.resume import open_record
from nemo_mwpo.rounds.settings import RoundsSettings
from nemo_mwpo.rounds.training import Collapsed, pause_if_due, train_round
from nemo_mwpo.runs import rounds as files
from nemo_mwpo.runs.collapse import remedy
from nemo_mwpo.runs.resume.lock import lock
from nemo_mwpo.runs.rounds import Round, RoundsRecord, round_folder


def run_rounds(rounds: RoundsSettings, settings: Settings) -> RoundsRecord:
    """Runs the rounds that are left, and returns the finished record. Raises `Paused` if it stops early."""
    folder, start = Path(str(settings.output_dir)), str(settings.model.name)
    # These find most mistakes before any time is spent on replies.
    open_models(settings, {})
    reward_code = RewardFunction(rounds.reward).code_digest() if rounds.reward else ""
    if rounds.reward_model:
        assert ModelFiles(rounds.reward_model).config
    first = _Sampler(start, rounds, settings)
    training, held_out = first.prompts
    say(f"Prompts: {len(training):,} to train on, and {len(held_out):,} held out")
    lock(folder)
    prompts = digest_of([prompt.row | {"dataset": None} for prompt in (*training, *held_out)])
    record = open_record(folder, rounds, settings, prompts)
    if not record.rounds:
        record.rounds = [_measure(0, start, first, folder)]
    elif record.reward_code != reward_code:
        say("The reward's file has changed, so the held-out replies are scored again. Pairs that exist are kept.")
        record.rounds = [
            _measure(entry.number, entry.model, _Sampler(entry.model_in(folder), rounds, settings), folder)
            for entry in record.rounds
        ]
    record.reward_code = reward_code
    record.write(folder)
    record.ending = _repeat(record, first, folder)
    record.write(folder)
    return record


def _repeat(record: RoundsRecord, sampler: "_Sampler", folder: Path) -> str:
    """Adds rounds to ``record``, and returns why no more follow. ``sampler`` has the starting model."""
    rounds, settings = sampler.rounds, sampler.settings
    while record.best is record.rounds[-1] and len(record.rounds) <= rounds.count:
        number, start = len(record.rounds), record.best.model_in(folder)
        here = round_folder(folder, number)
        if sampler.name != start:
            sampler = _Sampler(start, rounds, settings)
        say(f"Round {number} of at most {rounds.count}, from {start}")
        pairs = here / files.TRAINING_PAIRS
        if not pairs.exists():
            # Each round has other random numbers, and all differ from those of the held-out replies.
            replies = sampler.replies(here / files.REPLIES, settings.train.seed + (number << 32), held_out=False)
            if not _rank(replies, rounds, settings, pairs).pairs:
                return f"In round {number}, no prompt gave a pair."
        held_out_pairs = round_folder(folder, number - 1) / files.HELD_OUT_PAIRS
        try:
            model = train_round(settings, start, pairs, held_out_pairs if held_out_pairs.exists() else None, here)
        except Collapsed as signs:
            advice = remedy(settings.optim.lr or settings.default_rate())
            return f"Round {number} collapsed. {signs} {advice} With train.restart=true, its pairs are used again."
        sampler = _Sampler(str(model), rounds, settings)
        record.rounds.append(_measure(number, str(model.relative_to(folder)), sampler, folder))
        record.write(folder)
    if record.best is not record.rounds[-1]:
        return f"The held-out reward did not rise in round {record.best.number + 1}."
    return f"The reward was still rising at rounds.count={rounds.count}. The same command with a higher count goes on."


class _Sampler:
    """One model, which replies to the prompts. Neither is opened until a reply is missing."""

    def __init__(self, name: str, rounds: RoundsSettings, settings: Settings) -> None:
        self.name, self.rounds, self.settings = name, rounds, settings

    @cached_property
    def model(self) -> LocalModel:
        return LocalModel(self.name, self.settings, self.rounds.batch_size)

    @cached_property
    def prompts(self) -> tuple[list[Prompt], list[Prompt]]:
        """The prompts to train on, and those that are held out. Their hashes divide them, the same for every seed."""
        distinct = {prompt_key(prompt.row): prompt for prompt in self.model.read_prompts(str(self.rounds.prompts))}
        shuffled = [distinct[key] for key in sorted(distinct)]
        count = self.rounds.held_out_of(len(shuffled))
        return shuffled[count:], shuffled[:count]

    def replies(self, path: Path, seed: int, held_out: bool) -> list[Json]:
        """Returns the rows of the file of replies ``path``, after generating it if it does not exist."""
        if not path.exists():
            pause_if_due(self.settings)
            check_target(path, [])
            prompts = self.prompts[1 if held_out else 0]
            with replies_to(prompts, self.model, self.rounds.sampling(seed), path) as rows:
                write_rows(path, rows)
                say(f"{describe_replies(rows)} Wrote {path}")
            current_backend().release_memory()
        return [values for _, values in read_replies(str(path))]


def _rank(replies: list[Json], rounds: RoundsSettings, settings: Settings, pairs: Path) -> Ranking:
    """Scores the replies, and writes any pairs unless the file exists: a checkpoint may have trained on it."""
    scores = local_reward(rounds.reward, rounds.reward_model, settings).scores(replies)
    current_backend().release_memory()
    ranking = rank(replies, scores, rounds.pairs)
    say("\n".join(describe(ranking.summary())))
    if ranking.pairs and not pairs.exists():
        write_rows(pairs, ranking.rows())
    return ranking


def _measure(number: int, model: str, sampler: _Sampler, folder: Path) -> Round:
    """Samples the held-out prompts, with the same random numbers in every round, and scores the replies."""
    here, settings = round_folder(folder, number), sampler.settings
    say(f"Measuring {sampler.name} on the held-out prompts")
    replies = sampler.replies(here / files.HELD_OUT_REPLIES, settings.train.seed, held_out=True)
    ranking = _rank(replies, sampler.rounds, settings, here / files.HELD_OUT_PAIRS)
    rewards = [fmean(reply.reward for reply in group) if group else None for group in ranking.prompts.values()]
    if not number and not any(ranking.prompts.values()):
        raise UserError(f"No held-out reply has a reward: {ranking.unscored.most_common(1)[0][0]}.")
    return Round(
        number, model, rewards, fmean(row["tokens"] for row in replies), fmean(row["stopped"] for row in replies)
    )
