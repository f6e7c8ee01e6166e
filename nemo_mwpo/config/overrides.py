"""Parses ``KEY=VALUE`` arguments with Hydra's grammar, expands sweeps, and checks values against a dataclass."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar, get_type_hints
from urllib.parse import quote

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from nemo_mwpo.config.key_names import suggest_key
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.urls import without_secrets

T = TypeVar("T")
MAX_RUNS = 1000
_ARGUMENT = re.compile(r"(\+\+|\+|~|)([A-Za-z_][\w.@/-]*)(?:=(.*))?", re.DOTALL | re.ASCII)


@dataclass(frozen=True)
class Override:
    """One ``KEY=VALUE`` argument, in a form that Hydra accepts."""

    prefix: str  # "", "+", "++" or "~"
    key: str
    text: str | None  # the value, in Hydra's grammar

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.text is None else f"={self.text}")

    @property
    def value(self) -> Any:  # whatever Hydra's parser makes of it
        return OverridesParser.create().parse_override(str(self)).value()


def parse_override(argument: str, is_text: Callable[[str], bool]) -> Override:
    """Parses one argument, and quotes its value where Hydra would refuse or misread it.

    Hydra refuses values such as ``runs/lr=1e-6`` and ``données``. It also reads ``2024_01`` as a number, which is wrong
    for a key that ``is_text``.
    """
    match = _ARGUMENT.fullmatch(argument)
    if match is None or (match[3] is None and match[1] != "~"):
        raise UserError(f"The argument {argument!r} is not of the form KEY=VALUE.")
    prefix, key, text = match.groups()
    if text is None:
        return Override(prefix, key, text)
    try:
        parsed = OverridesParser.create().parse_override(argument)
    except HydraException:
        return Override(prefix, key, _quote(_read_collection(text)))
    if not is_text(key):
        if parsed.is_sweep_override():
            raise UserError(
                f"{argument} gives several values. Write a list as [a,b], or sweep with `train --multirun`."
            )
    elif parsed.is_sweep_override() or isinstance(parsed.value(), int | float):
        text = _quote(text)
    return Override(prefix, key, text)


def expand_sweep(arguments: Sequence[str], fixed: Collection[str]) -> dict[str, list[str]]:
    """Returns the arguments of each run of a Hydra multirun, by folder name. Keys in ``fixed`` cannot vary."""
    choices = [list(dict.fromkeys(_choices(argument))) for argument in arguments]
    for argument, values in zip(arguments, choices, strict=True):
        if len(values) > 1 and key_of(argument) in fixed:
            raise UserError(f"{argument} cannot vary within a sweep. Give it one value.")
    if math.prod(map(len, choices)) > MAX_RUNS:
        raise UserError(f"The sweep has too many runs: the limit is {MAX_RUNS:,}. Split it.")
    varied = [number for number, values in enumerate(choices) if len(values) > 1]
    runs = {}
    for run in itertools.product(*choices):
        folder = ",".join(quote(without_secrets(run[number]), safe="=") for number in varied)
        if folder in runs:
            raise UserError("The sweep has URLs that differ only in a password or a query. Run them one by one.")
        runs[folder] = list(run)
    return runs


def _choices(argument: str) -> list[str]:
    """Returns one argument for each value that ``argument`` sweeps over."""
    key, _, text = argument.partition("=")
    if "," in text and not re.search(r"""[][(){}'"\\]""", text):  # as typed, where Hydra would retype or refuse
        return [f"{key}={value.strip()}" for value in text.split(",")]
    try:
        parsed = OverridesParser.create().parse_override(argument)
        values = parsed.sweep_string_iterator() if parsed.is_sweep_override() else []
        return [f"{key}={value}" for value in itertools.islice(values, MAX_RUNS + 1)] or [argument]
    except HydraException:
        return [argument]


def _read_collection(text: str) -> object:
    """Returns the list or dictionary of strings that ``text`` spells, or else the text itself."""
    if text.startswith(("[", "{")):
        try:
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            pass
    return text


def _quote(value: object) -> str:
    """Returns ``value`` in Hydra's grammar, with each of its scalars as a quoted string."""
    if isinstance(value, list):
        return f"[{','.join(map(_quote, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_quote(item)}' for key, item in value.items())}}}"
    return QuotedString(str(value), Quote.single).with_quotes()


def dotted_keys(tree: object, prefix: str = "") -> Iterator[str]:
    """Yields the dotted key of every section and value in nested dictionaries."""
    if not isinstance(tree, dict):
        return
    for name, value in tree.items():
        yield f"{prefix}{name}"
        yield from dotted_keys(value, f"{prefix}{name}.")


def put_dotted(values: Json, dotted_key: str, value: object) -> None:
    """Sets a key such as ``optim.lr`` in the nested ``values``, and adds any section that is missing."""
    *sections, last = dotted_key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise UserError(f"There is no setting {dotted_key}.")
    values[last] = value


def documented_keys(schema: type, prefix: str = "") -> Iterator[tuple[str, tuple[object, str]]]:
    """Yields each key under the dataclass ``schema``, with its default and its annotated meaning."""
    for name, kind in get_type_hints(schema, include_extras=True).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from documented_keys(kind, f"{prefix}{name}.")
        elif hasattr(kind, "__metadata__"):
            default = OmegaConf.structured(schema)[name]
            (meaning,) = kind.__metadata__
            if default == {}:  # The user chooses the keys of this section.
                yield f"{prefix}{name}.NAME", ("", meaning)
            else:
                yield f"{prefix}{name}", (default, meaning)


def as_typed(value: object) -> str:
    """Returns ``value`` as it is written on the command line."""
    return value if isinstance(value, str) else str(value).lower().replace("none", "null").replace(" ", "")


def literal(value: object) -> object:
    """Returns ``value``, escaped so that OmegaConf reads no ``${`` in it as an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def typed_settings(schema: type[T], values: Mapping[str, object], prefix: str = "") -> T:
    """Returns an instance of the dataclass ``schema`` with ``values``, after checking their keys and types."""
    defaults = OmegaConf.structured(schema)
    for name, value in values.items():
        if name in defaults and isinstance(defaults[name], DictConfig) and not isinstance(value, Mapping):
            example = f"{prefix}{name}.{next(iter(defaults[name]), 'KEY')!s}={value}"
            raise UserError(f"{prefix}{name} is a group of settings. Name one, as in {example}")
    try:
        return OmegaConf.to_object(OmegaConf.merge(defaults, values))  # type: ignore[return-value]
    except ConfigKeyError as error:
        unknown = f"{prefix}{error.full_key}"
        # OmegaConf stops at the first unknown section, but it is the whole key that says which setting was meant.
        inside = [key for key in dotted_keys(dict(values), prefix) if key.startswith(f"{unknown}.")]
        key = max(inside, key=len, default=unknown)
        known = dotted_keys(OmegaConf.to_container(defaults), prefix)
        method_keys = ["method.beta"] if "method" in defaults else []  # The schema leaves a method's settings open.
        keys = [*known, *method_keys]
        suggestion = suggest_key(key, keys) or suggest_key(unknown, keys)
        raise UserError(f"There is no setting {key}.{suggestion}") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{prefix}{error.full_key or 'A setting'}: {str(error).splitlines()[0]}.") from error


def key_of(argument: str) -> str:
    """Returns the key of a KEY=VALUE argument, without any of Hydra's plus signs."""
    return argument.lstrip("+").partition("=")[0]
