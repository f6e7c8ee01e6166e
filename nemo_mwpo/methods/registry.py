"""Finds a method by name: a built-in one, one that a package adds through an entry point, or any ``MODULE.CLASS``."""

import math
from dataclasses import fields
from importlib.metadata import entry_points
from numbers import Real
from typing import Any, get_type_hints

from nemo_mwpo.errors import UserError, suggest
from nemo_mwpo.methods.base import Method
from nemo_mwpo.methods.baselines.apo import APOZero
from nemo_mwpo.methods.baselines.cpo import CPO
from nemo_mwpo.methods.baselines.focalpo import FocalPO
from nemo_mwpo.methods.baselines.ipo import IPO
from nemo_mwpo.methods.baselines.kto import KTO
from nemo_mwpo.methods.baselines.orpo import ORPO
from nemo_mwpo.methods.baselines.rainbowpo import RainbowPO
from nemo_mwpo.methods.baselines.rpo import BackwardRPO, ForwardRPO, SquaredRPO
from nemo_mwpo.methods.baselines.simpo import SimPO
from nemo_mwpo.methods.baselines.slic import SLiC
from nemo_mwpo.methods.baselines.tr_dpo import TRDPO
from nemo_mwpo.methods.dpo import DPO
from nemo_mwpo.methods.hypo import HyPO
from nemo_mwpo.methods.hypo_mwpo import HyPOMWPO
from nemo_mwpo.methods.mwpo import MWPO
from nemo_mwpo.methods.sft import SFT
from nemo_mwpo.methods.user_classes import checked, import_class

ENTRY_POINT_GROUP = "nemo_mwpo.methods"

BUILT_IN: dict[str, type[Method]] = {
    "dpo": DPO,
    "hypo": HyPO,
    "mwpo": MWPO,
    "hypo_mwpo": HyPOMWPO,
    "slic": SLiC,
    "cpo": CPO,
    "kto": KTO,
    "apo_zero": APOZero,
    "simpo": SimPO,
    "orpo": ORPO,
    "focalpo": FocalPO,
    "tr_dpo": TRDPO,
    "rainbowpo": RainbowPO,
    "ipo": IPO,
    "rpo_sq": SquaredRPO,
    "rpo_bwd_kl": BackwardRPO,
    "rpo_fwd_kl": ForwardRPO,
    "sft": SFT,
}


def method_names() -> list[str]:
    return sorted({*BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names})


def is_dotted(name: str) -> bool:
    """Returns whether `method_class` would import ``name`` as ``MODULE.CLASS``, and so run that module's code."""
    parts = str(name).split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts)) and name not in method_names()


def method_class(name: str) -> type[Method]:
    """Returns the class of the method ``name``. Check a name from a stored file with `is_dotted` first."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return checked(name, entry_point.load())
    if is_dotted(name):
        return checked(name, import_class(name))
    names = method_names()
    raise UserError(
        f"There is no method {name!r}.{suggest(str(name).lower(), names)} Choose from {', '.join(names)}, "
        "or name a class of your own as MODULE.CLASS."
    )


def make_method(name: str, /, **settings: object) -> Method:
    """Returns the method called ``name``, with ``settings`` in place of its defaults."""
    cls = method_class(name)
    known = [field.name for field in fields(cls)]
    kinds = get_type_hints(cls)
    for setting in settings:
        if setting not in known:
            raise UserError(
                f"The method {name} has no setting {setting!r}.{suggest(setting, known)} "
                f"Its settings are {', '.join(known)}."
            )
    return cls(**{setting: _typed(setting, value, kinds[setting]) for setting, value in settings.items()})


def _typed(setting: str, value: object, kind: object) -> Any:
    """Checks a setting's value against its field's type, and converts a number to that type."""
    if kind is bool and not isinstance(value, bool):
        raise UserError(f"method.{setting}={value} must be true or false.")
    if kind not in (int, float):
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise UserError(f"method.{setting}={value!r} must be a finite number, without quotes.")
    if kind is int and value != math.floor(value):
        raise UserError(f"method.{setting}={value} must be a whole number.")
    return math.floor(value) if kind is int else float(value)
