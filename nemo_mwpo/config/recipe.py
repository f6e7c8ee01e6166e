"""Reads a recipe: one of those in ``conf/recipe``, a user's YAML file, or the config.yaml of a run to repeat."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_mwpo.config.overrides import literal, put_dotted
from nemo_mwpo.console import say
from nemo_mwpo.data.files.hub_sets import at_recorded_commit
from nemo_mwpo.errors import UserError, suggest
from nemo_mwpo.json_type import Json
from nemo_mwpo.revisions import at_revision, pin
from nemo_mwpo.runs.resume.recorded import COMMITS, recorded_commits
from nemo_mwpo.versions import versions

_UNREADABLE = (OSError, UnicodeError, AssertionError, AttributeError, TypeError, yaml.YAMLError, OmegaConfBaseException)
_OTHER_SPACES = re.compile(r"[\u00a0\u2000-\u200b\u202f\u3000]")
REPEAT_ALIGNER = "To repeat a run of `aligner`, give its command again, with another exp_manager.explicit_log_dir."


def recipes() -> list[str]:
    """Returns the names of the built-in recipes."""
    return sorted(path.name.removesuffix(".yaml") for path in (files("nemo_mwpo.conf") / "recipe").iterdir())


def read_recipe(name: str) -> Json:
    """Returns a recipe's settings, nested by section.

    In a recipe, as on the command line, ``${`` begins an OmegaConf interpolation unless a backslash comes before it. In
    a run's config.yaml it is plain text. A copy of that file without ``command`` and ``versions`` is an ordinary
    recipe.
    """
    if name in recipes():
        return _built_in(name)
    if not name.lower().endswith((".yaml", ".yml")):
        advice = f"Choose from {', '.join(recipes())}, or give a .yaml file of your own."
        raise UserError(f"There is no recipe {name!r}.{suggest(name, recipes())} {advice}")
    try:
        text = _with_plain_spaces(Path(name).expanduser().read_text("utf-8-sig"))
        if re.search("^versions:", text, re.MULTILINE):
            return _repeated(name, yaml.safe_load(text))
        values = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        place = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        raise UserError(f"The recipe {name} cannot be read as YAML{place}: {error.problem}.{advice}") from error
    except _UNREADABLE as error:
        raise UserError(f"The recipe {name} cannot be read: {error}") from error
    if not isinstance(values, dict) or not values:
        raise UserError(f"The recipe {name} must hold settings, as KEY: VALUE.")
    return _nested({str(key): value for key, value in values.items()})


def _with_plain_spaces(text: str) -> str:
    """Replaces the no-break spaces of pasted text, which YAML reads as letters, except inside a value."""
    plain = _OTHER_SPACES.sub(" ", text)
    characters = list(plain)
    for token in yaml.scan(plain):
        if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark:
            span = slice(token.start_mark.index, token.end_mark.index)
            characters[span] = text[span]
    return "".join(characters)


def _nested(recipe: Json) -> Json:
    """Moves dotted keys, such as ``optim.lr: 1e-6``, into their sections."""
    values = {key: value for key, value in recipe.items() if "." not in key}
    if isinstance(values.get("method"), str):
        values["method"] = {"name": values["method"]}
    for key, value in recipe.items():
        if "." in key:
            put_dotted(values, key, value)
    return values


def _repeated(name: str, run: Json) -> Any:
    """Returns the settings in the config.yaml of `train` or `evaluate`, without what held only for that job.

    The repeat gets a new folder and detects its backend anew. ``train.restart``, ``accept_changed_data`` and
    ``model.trust_remote_code`` are off unless given again. The user is told which library versions differ.

    The folder is outputs/NAME-repeat. The same command resumes there, so a further repeat needs another ``output_dir``.
    """
    if run.pop("command", None) not in ("train", "evaluate"):
        raise UserError(f"{name} is not from `train` or `evaluate`, so it is no recipe. {REPEAT_ALIGNER}")
    recorded = run.pop("versions")
    backend = run.pop("backend", None)
    changes = ""
    for library, version in versions().items():
        if recorded.get(library, version) != version:
            changes += f" {library} was {recorded[library]}, and is {version}."
    say(f"Repeating {name}, which ran on {backend}.{changes}")
    run["output_dir"] = f"outputs/{Path(run.get('output_dir') or '.').resolve().name}-repeat"
    run["accept_changed_data"] = False
    run.setdefault("train", {})["restart"] = False
    run.setdefault("model", {})["trust_remote_code"] = False
    run.setdefault("data", {}).setdefault("truncation", "keep_end")  # the only rule that the first release had
    _pin_commits(run)
    return literal(run)


def _pin_commits(run: Json) -> None:
    """Writes each recorded commit into its name, so that a name on the command line replaces both."""
    commits = recorded_commits(run)
    run.pop(COMMITS, None)
    for split in ("train", "validation"):
        sources = run["data"].get(split)
        if isinstance(sources, list):
            run["data"][split] = [at_recorded_commit(str(source), commits) for source in sources]
        elif isinstance(sources, str):
            run["data"][split] = at_recorded_commit(sources, commits)
    named = set()
    for model in (run["model"], run.get("reference") or {}):
        name = model.get("name")
        if name in commits:
            model["name"] = at_revision(name, commits[name])
            named.add(name)
    # No setting names an adapter's base.
    if bases := {name: commits[name] for name in commits.keys() - named if not name.startswith("datasets/")}:
        pin(bases)


def _built_in(name: str) -> Any:
    """Returns the settings in ``conf/recipe/NAME.yaml``."""
    with initialize_config_module("nemo_mwpo.conf", version_base=None):
        return OmegaConf.to_container(compose("train", [f"recipe={name}"]))
