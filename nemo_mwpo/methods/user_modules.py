"""Imports a user's own module, for a method or a reward function, and explains any failure in one message."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from nemo_mwpo.errors import UserError


def import_user_module(module: str, typed: str) -> ModuleType:
    """Imports ``module`` from the working folder or the installed packages. Messages begin with what was ``typed``.

    The working folder is on the path only during this import, or a file in it could shadow a library that is imported
    later. So the module must import its neighbours at its top.
    """
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UserError(f"{typed}: the module {module} is neither in {folder} nor installed.") from error
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
        raise UserError(f"{typed}: importing {module} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
