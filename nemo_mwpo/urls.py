"""Opens URLs with fsspec, explains its failures, and keeps a URL's secrets out of files and messages."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from typing_extensions import Self

from nemo_mwpo.errors import UserError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_HIDDEN = "***"
_URL = re.compile(r"(?:\w+::)*([a-z][a-z0-9+.-]*)://", re.IGNORECASE)  # fsspec chains schemes with "::".
_URL_IN_TEXT = re.compile(rf"""{_URL.pattern}[^\s'"]*[^\s'".,:\]}}]""", re.IGNORECASE)
# A password may hold "/" or "@", unless it reads as a port. A name alone is a token only on the web: Azure writes
# CONTAINER@ACCOUNT.
_LOGIN = re.compile(r"(?<=://)[^/:@]*:(?!\d+(/|$))[^@]*@([^?@]*@)*|((?<=http://)|(?<=https://))[^/@]+@", re.IGNORECASE)
# In a pattern, "?" stands for one character.
_QUERY = re.compile(r"\?(?=\w[^/]*=).*")
_WEB_QUERY = re.compile(r"\?.*")
_PACKAGES = {"s3": "'s3fs>=2023.1'", "gs": "gcsfs", "az": "adlfs", "http": "aiohttp", "sftp": "paramiko"}
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "https": "http", "ssh": "sftp"}
_CREDENTIALS = {"s3": "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, for an account that may."}
_IS_DENIED = re.compile(r"Credential|PermissionError|Authentication")  # in the names of the libraries' exceptions


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


def hiding_secrets(name: str) -> str:
    """Returns a `Url` if ``name`` is a URL, and otherwise ``name`` itself."""
    return Url(name) if is_url(name) else name


def without_secrets(text: str) -> str:
    """Returns ``text`` with the password and the query of each URL in it hidden."""
    return _URL_IN_TEXT.sub(lambda match: Url(match[0]), text)


class Url(str):
    """A URL whose text has ``***`` for any password and query, so that it can be printed and stored."""

    whole: str  # as it was given
    kind: str  # its scheme, or the usual one for the same service

    def __new__(cls, text: str) -> Self:
        match = _URL.match(text)
        scheme = match[1].lower() if match else ""
        kind = _ALIASES.get(scheme, scheme)
        query = _WEB_QUERY if kind == "http" else _QUERY
        url = super().__new__(cls, query.sub(f"?{_HIDDEN}", _LOGIN.sub(f"{_HIDDEN}@", text)))
        url.whole, url.kind = text.whole if isinstance(text, Url) else text, kind
        return url

    @property
    def without_query(self) -> str:
        return self.removesuffix(f"?{_HIDDEN}")

    def open(self) -> tuple["AbstractFileSystem", str]:
        """Returns the file system, and the path within it. The path may hold secrets."""
        from fsspec.core import url_to_fs

        if self.whole.endswith(f"?{_HIDDEN}") or f"://{_HIDDEN}@" in self.whole:
            raise UserError(f"{self} was recorded without its password or query. Give the whole URL again.")
        # A signature is of the URL as it was encoded. With trust_env, aiohttp reads ~/.netrc and uses a proxy.
        is_web = self.kind == "http" and "::" not in self.partition("/")[0]
        options = {"encoded": "?" in self, "client_kwargs": {"trust_env": True}} if is_web else {}
        try:
            filesystem, path = url_to_fs(self.whole, **options)
        except ImportError as error:
            advice = f"pip install {_PACKAGES[self.kind]}" if self.kind in _PACKAGES else str(error)
            raise UserError(f"{self} needs a further package: {advice}") from None
        filesystem.invalidate_cache()  # fsspec reuses a file system, with what it has listed.
        return filesystem, path

    @contextmanager
    def explaining(self, action: str, advice: str = "") -> Iterator[None]:
        """Turns any failure into a `UserError` which says that the URL cannot be ``action``, such as "read"."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each file system raises those of its own client library.
            chain = _chain(error)
            if any(_IS_DENIED.search(type(x).__name__) or _status(x) in (401, 403) for x in chain):
                advice = f"{_CREDENTIALS.get(self.kind, 'Check the credentials.')} {advice}"
            # The cause is dropped, since a traceback would quote the whole URL.
            raise UserError(f"{self} cannot be {action}: {self.cause_of(error)}. {advice}".strip()) from None

    def cause_of(self, error: BaseException) -> str:
        """Returns a few words on why a request to this URL failed, with none of its secrets."""
        chain = _chain(error)
        if status := next(filter(None, map(_status, chain)), None):
            return f"the server answered with HTTP {status}"
        root = chain[-1]
        if isinstance(root, OSError) and (root.errno or 0) > 0 and type(root).__module__ == "builtins":
            return os.strerror(root.errno or 0)
        if isinstance(root, FileNotFoundError):
            return "it does not exist"
        # A library may quote any part of a secret, in any encoding, so its words cannot be cleaned.
        words = str(root).strip().partition("\n")[0].rstrip(".") if self == self.whole else ""
        return f"{words:.300}" or type(root).__name__


def _chain(error: BaseException) -> list[BaseException]:
    """Returns ``error`` and what led to it, with the first cause last."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status in an error of aiohttp or requests."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None
