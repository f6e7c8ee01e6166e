"""Imports a user's own method by name, and checks it for mistakes that Python would let pass."""

import inspect
from dataclasses import MISSING, fields
from typing import TypeGuard

from nemo_mwpo.errors import UserError, suggest
from nemo_mwpo.methods.base import Method
from nemo_mwpo.methods.user_modules import import_user_module


def import_class(name: str) -> object:
    """Returns what ``MODULE.CLASS`` names. This runs the module, so the name must not come from a stored file."""
    module_name, _, class_name = name.rpartition(".")
    module = import_user_module(module_name, f"method={name}")
    if class_name not in vars(module):
        methods = [key for key, value in vars(module).items() if _is_method(value) and value is not Method]
        raise UserError(
            f"method={name}: {getattr(module, '__file__', None) or module_name} has no class {class_name!r}."
            f"{suggest(class_name, methods) or ' The form is method=MODULE.CLASS, without .py.'}"
        )
    return vars(module)[class_name]


def _is_method(value: object) -> TypeGuard[type[Method]]:
    return isinstance(value, type) and issubclass(value, Method)


def checked(name: str, cls: object) -> type[Method]:
    """Returns ``cls`` if it is a complete `Method` whose settings are all dataclass fields with defaults, or raises."""
    if not _is_method(cls):
        raise UserError(f"method={name} is not a class that derives from nemo_mwpo.Method.")
    if lacking := sorted(cls.__abstractmethods__):
        raise UserError(f"method={name} does not define {' or '.join(lacking)}.")
    settings = {field.name: field for field in fields(cls)}
    # In both cases the class would be built without complaint, and train with its parent's values.
    for owner in filter(_is_method, cls.__mro__):
        annotated = inspect.get_annotations(owner)
        if "__dataclass_fields__" not in vars(owner) and any("ClassVar" not in str(x) for x in annotated.values()):
            raise UserError(f"method={name}: put @dataclass(kw_only=True) above {owner.__name__}, which has settings.")
        untyped = (vars(owner).keys() & settings.keys()) - annotated.keys()
        if untyped:
            raise UserError(
                f"method={name}: {owner.__name__}.{min(untyped)} would be ignored. Give it a type, as in "
                "`beta: float = 0.1`, in a class under @dataclass(kw_only=True)."
            )
    for setting, field in settings.items():
        if field.default is MISSING and field.default_factory is MISSING:
            raise UserError(f"method={name}: its setting {setting} has no default. Give it one in the class.")
    return cls
