"""Checks that an output path is local, and not a URL."""

import re

from nemo_mwpo.errors import UserError
from nemo_mwpo.urls import Url

# One slash is enough, since pathlib turns s3://bucket into s3:/bucket. fsspec chains schemes with "::".
_URL = re.compile(r"(?:\w+::)*([a-z][a-z0-9+.-]*):/+", re.IGNORECASE)


def require_local(path: object, what: str) -> None:
    """Refuses a URL, which would be taken for a folder named after its scheme. ``what`` is the setting or argument."""
    if match := _URL.match(str(path)):
        scheme, rest = match[1], str(path)[match.end() :]
        if scheme.lower() == "file":
            raise UserError(f"{what} must be a path, not a URL. Give it as /{rest}.")
        raise UserError(
            f"{what} is {Url(f'{scheme}://{rest}')}, but only local or mounted file systems can be written to. "
            "Give a path on one, and upload the result afterwards."
        )
