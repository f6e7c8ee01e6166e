"""Builds `Settings` from the defaults, then a recipe, then the command line. It also writes the keys' help."""

import argparse
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from textwrap import fill

from nemo_mwpo import cache
from nemo_mwpo.config.overrides import (
    Override,
    as_typed,
    documented_keys,
    parse_override,
    put_dotted,
    typed_settings,
)
from nemo_mwpo.config.recipe import read_recipe, recipes
from nemo_mwpo.config.settings import Settings, method_objects
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods import Method, method_class, method_names
from nemo_mwpo.methods.registry import BUILT_IN, is_dotted

Keys = dict[str, tuple[object, str]]  # each key's default and meaning
_DEFAULT_METHOD = "dpo"
_TEXT_KEYS = (
    *("recipe", "backend", "output_dir", "cache_dir", "model.name", "reference.name", "data.chat_template"),
    *("data.system_prompt", "data.train", "data.validation", "train.max_time", "parallel.timeout"),
    *("device", "device_memory"),
)
# Prefixes of the keys that a command uses. `evaluate` and `inspect` accept the rest, so that a recipe serves all three.
_INSPECTED = ("recipe", "method", "model.", "data.", "cache_dir")
_SCORING = ("train.global_batch", "train.micro_batch", "train.precision", "train.transformer_engine", "train.max_time")
_PLANNED = ("train.recompute", "train.epochs", "train.max_steps", "train.keep", "train.save", "train.validation")
_KEY_PREFIXES = {
    "inspect": _INSPECTED,
    "evaluate": (*_INSPECTED, *_SCORING, "reference.", "backend", "device", "output_dir", "parallel."),
    "aligner": ("method", "reference.", "backend", "cache_dir", "accept_changed_data", "train.restart", "mlflow."),
    "plan": (*_INSPECTED, *_SCORING[:3], *_PLANNED, "reference.", "backend", "device", "parallel.", "lora."),
    "doctor": ("backend", "devices"),
}


def keys_of(command: str) -> Keys:
    """Returns the keys that ``command`` uses."""
    keys: Keys = {
        "recipe": (None, f"Settings to start from: a YAML file, a run's config.yaml, or one of {', '.join(recipes())}"),
        "method": (_DEFAULT_METHOD, "The loss, by name"),
        "method.SETTING": ("", "A setting of that loss, such as beta"),
    } | dict(documented_keys(Settings))
    return {key: row for key, row in keys.items() if key.startswith(_KEY_PREFIXES.get(command, ""))}


def parser_for(
    command: str, description: str, more_keys: Keys | None = None, without: Collection[str] = ()
) -> argparse.ArgumentParser:
    """Returns a parser of ``KEY=VALUE`` arguments, whose help lists the command's keys but those in ``without``."""

    class Parser(argparse.ArgumentParser):
        def format_help(self) -> str:  # Built on demand, since it loads the methods of all installed packages.
            keys = (more_keys or {}) | {key: row for key, row in keys_of(command).items() if key not in without}
            return "\n".join([super().format_help(), *_help(keys), ""])

    parser = Parser(prog=f"nemo-mwpo {command}", description=description)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="any of the keys below")
    return parser


def _help(keys: Keys) -> Iterator[str]:
    """Yields the lines of help that list ``keys`` and, if the command takes one, the methods."""
    yield "keys, with their defaults:"
    for key, (default, meaning) in keys.items():
        yield fill(f"  {f'{key}={as_typed(default)}':34}  {meaning}", 120, subsequent_indent=" " * 38)
    if "method" in keys:
        yield "\nmethods, with their settings' defaults (docs/methods.md has the formulas):"
        for name in method_names():
            defaults = (f"{field.name}={as_typed(field.default)}" for field in fields(method_class(name)))
            yield f"  {name:12} {' '.join(defaults)}"


def _is_text(key: str) -> bool:
    """Whether the key's value is text even if it looks like a number or a sweep."""
    return key in _TEXT_KEYS or key.startswith(("wandb.", "mlflow.", "data.columns."))


def read_settings(arguments: Sequence[str]) -> Settings:
    """Returns the settings that the ``KEY=VALUE`` arguments of a command give."""
    overrides: dict[str, Override] = {}
    for override in (parse_override(argument, _is_text) for argument in arguments):
        if override.prefix == "~":
            raise UserError(f"{override} would remove a setting. Give it a value, or null.")
        if overrides.setdefault(override.key, override).value != override.value:
            raise UserError(f"{overrides[override.key]} and {override} give two values for the same key. Remove one.")
    return settings_from({key: override.value for key, override in overrides.items()})


def settings_from(given: Json) -> Settings:
    """Returns the settings for values under dotted keys, and points this process's cache at ``cache_dir``."""
    typed = dict(given)
    recipe = typed.pop("recipe", None)
    values = {} if recipe is None else read_recipe(str(recipe))
    method_section = values.get("method", {})
    method_section = method_section if isinstance(method_section, dict) else {"name": method_section}
    chosen = typed.pop("method", None)
    if isinstance(chosen, Method):
        values["method"] = _register_method(chosen, typed)
    else:
        name = str(chosen or _method_of_recipe(method_section, recipe))
        method_class(name)  # Raises if there is no such method.
        # A recipe's method settings are for its own method; another keeps its defaults.
        values["method"] = {"name": name} | (method_section if method_section.get("name", name) == name else {})
    for key, value in typed.items():
        put_dotted(values, key, value)
    settings = typed_settings(Settings, values)
    if settings.cache_dir:
        os.environ[cache.VARIABLE] = settings.cache_dir
    return settings


def _register_method(method: Method, typed: Json) -> Json:
    """Registers a `Method` object and returns its section of the settings.

    A built-in method keeps its usual name, so that the command can resume a run that Python began.
    """
    if stray := [key for key in typed if key.startswith("method.")]:
        raise UserError(f"The method is an object, which holds its own settings. Set {stray[0]} there.")
    kind = type(method)
    name = next((name for name in BUILT_IN if BUILT_IN[name] is kind), f"{kind.__module__}.{kind.__name__}")
    method_objects[name] = method
    return {"name": name}


def _method_of_recipe(method_section: Json, recipe: object) -> str:
    """Returns the name of the recipe's method. A file may not name a module, since its code would run."""
    if method_section.get("name", _DEFAULT_METHOD) is None:
        raise UserError(f"The recipe {recipe} leaves its method's name empty. Choose from {', '.join(method_names())}.")
    name = str(method_section.get("name", _DEFAULT_METHOD))
    if is_dotted(name):
        raise UserError(
            f"The recipe {recipe} takes its method from a Python module, whose code would run. If you trust it, "
            f"name it yourself: add method={name}, or in Python pass that name or the object as method."
        )
    return name
