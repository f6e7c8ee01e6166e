"""A client for an OpenAI-compatible chat endpoint.

The API key is sent in one header, only to the address that the user named, and is removed from every message.
"""

import io
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from threading import Event

import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies
from urllib3.exceptions import HTTPError, InvalidHeader, LocationParseError, MaxRetryError, ReadTimeoutError
from urllib3.util import Retry, Url, parse_url

from nemo_mwpo.console import warn
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json

_PATH = "/chat/completions"
_RETRIED_STATUSES = (408, 409, 429, *range(500, 1000))
_BAD_REQUEST_STATUSES = (400, 413, 422)  # such as for a text that is too long, or that a filter stops
_BACKOFF_FACTOR = 1.0  # urllib3 then waits 0, 2, 4, 8 … seconds, up to 120.
_MAX_RETRY_AFTER = 600.0  # seconds
# After this many, a request is given up if the endpoint answers others. At temperature 0 the model would loop again.
_MAX_TIMEOUTS = 2
# A shorter key is a local server's placeholder, such as vLLM's EMPTY, and could be a part of any text.
_SHORTEST_KEY, _SHORTEST_KEY_IN_A_REPLY = 5, 16
_HEALTH_CHECK = [{"role": "user", "content": "Reply with the one word OK."}]


class NoAnswer(Exception):
    """One request got no usable answer. Other requests may still get one."""

    def __init__(self, reason: str, text: str | None = None) -> None:
        super().__init__(reason)
        self.text = text  # of an answer that came, and was of no use


@dataclass(frozen=True)
class Completion:
    """An endpoint's answer."""

    text: str
    reasoning: str  # if the server gives it apart from the text
    calls_tools: bool
    is_cut: bool  # at a limit of tokens
    tokens: int | None  # if the server counts them


@dataclass(frozen=True)
class _TransientFailure:
    """Why an attempt failed, where another attempt may succeed."""

    text: str
    is_timeout: bool = False
    is_rate_limit: bool = False
    retry_after: float = 0  # the seconds that the server asks to wait


class Endpoint:
    """Sends chat completion requests, from any number of threads. Setting ``cancelled`` ends all their retries."""

    def __init__(self, url: str, key_variable: str | None, timeout: float, retries: int, connections: int) -> None:
        self.url, self.timeout, self.connections = _completions_url(url), timeout, connections
        self.name = self.url._replace(query=None).url  # Some services take a key in the query.
        self.cancelled = Event()
        self._key = _read_key(key_variable) if key_variable else None
        self._pool = _pool_manager(self.url, connections)
        self._retry = Retry(
            retries, allowed_methods=["POST"], status_forcelist=_RETRIED_STATUSES, backoff_factor=_BACKOFF_FACTOR
        )

    def ask(self, request: Json) -> Completion:
        """Returns the answer. Raises `NoAnswer` if this request is at fault, or `UserError` if all would fail.

        urllib3's `Retry` says which failures to retry, how often, and how long to wait. The loop is here because
        urllib3's own cannot be cancelled while it sleeps, and does not cover a body that is read against a deadline.
        """
        retry, timeouts = self._retry, 0
        while True:
            outcome = self._attempt(request)
            if isinstance(outcome, Completion):
                return outcome
            failure = outcome
            if failure.retry_after > _MAX_RETRY_AFTER:
                minutes = failure.retry_after / 60
                raise UserError(f"{self.name} asks for a wait of {minutes:,.0f} minutes ({failure.text}).")
            timeouts += failure.is_timeout
            try:
                retry, is_exhausted = retry.increment("POST"), False
            except MaxRetryError:
                is_exhausted = True
            if is_exhausted or timeouts >= _MAX_TIMEOUTS:
                self._skip_if_at_fault(request, failure, has_timed_out=timeouts > 0)
            if is_exhausted or not self._wait(max(retry.get_backoff_time(), failure.retry_after), failure):
                raise UserError(f"{self.name} gave no answer, with --retries {self._retry.total} ({failure.text}).")

    def _attempt(self, request: Json) -> Completion | _TransientFailure:
        """Sends the request once, and returns the answer or a failure that is worth a retry."""
        try:
            response = self._post(request)
        except HTTPError as error:
            text = self._redact(f"{type(error).__name__}: {error}")
            return _TransientFailure(text, is_timeout=isinstance(error, ReadTimeoutError))
        if not self._retry.is_retry("POST", response.status):
            return self._read_answer(response)
        retry_after = 0.0
        with suppress(InvalidHeader):
            retry_after = self._retry.get_retry_after(response) or 0.0
        is_rate_limit = response.status == 429
        return _TransientFailure(self._describe(response), is_rate_limit=is_rate_limit, retry_after=retry_after)

    def _wait(self, seconds: float, failure: _TransientFailure) -> bool:
        """Announces the next attempt and waits for it. Returns False if it has been cancelled."""
        if self.cancelled.is_set():
            return False
        warn(f"{failure.text}. Trying again in {seconds:.0f} s.")
        return not self.cancelled.wait(seconds)

    def _skip_if_at_fault(self, request: Json, failure: _TransientFailure, has_timed_out: bool) -> None:
        """Raises `NoAnswer` if the endpoint answers a short question.

        The fault is then in this request, such as an answer that never ends. If that stopped the command, it would
        stop every later command as well.
        """
        if failure.is_rate_limit or self.cancelled.is_set():
            return
        try:
            if self._post(request | {"messages": _HEALTH_CHECK}).status != 200:
                return
        except HTTPError:
            return
        if has_timed_out:
            raise NoAnswer(f"the answer did not end within --timeout {self.timeout}")
        raise NoAnswer(f"the endpoint fails on this request ({failure.text})")

    def _post(self, request: Json) -> urllib3.HTTPResponse:
        """Sends one request and reads its whole body within the timeout. A redirect is not followed."""
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        deadline = time.monotonic() + self.timeout
        response = self._pool.urlopen(
            "POST",
            self.url.url,
            body=json.dumps(request).encode(),
            headers=headers,
            timeout=self.timeout,
            retries=False,
            redirect=False,
            preload_content=False,
        )
        # urllib3's timeout is for each read, and some services send spaces for as long as the model generates.
        chunks = []
        for chunk in response.stream(64, decode_content=False):
            chunks.append(chunk)
            if time.monotonic() > deadline:
                response.close()
                response.release_conn()
                raise ReadTimeoutError(self._pool.connection_from_url(self.name), self.name, "The answer timed out.")
        return urllib3.HTTPResponse(io.BytesIO(b"".join(chunks)), response.headers, response.status)

    def _read_answer(self, response: urllib3.HTTPResponse) -> Completion:
        """Returns a chat completion, or raises the error that any other response calls for."""
        status = response.status
        if status in _BAD_REQUEST_STATUSES:
            raise NoAnswer(f"the endpoint refused it ({self._describe(response)})")
        if status in (401, 403):  # The body is not shown, since it may quote a part of the key.
            advice = "Check the key, and what it may use" if self._key else "Name a key's variable with --key-variable"
            raise UserError(f"{self.name} refuses access (HTTP {status}). {advice}.")
        if 300 <= status < 400:
            raise UserError(f"{self.name} redirects (HTTP {status}), which is not followed. Name the final address.")
        if status != 200:
            raise UserError(f"{self.name} answers {self._describe(response)}. Check --endpoint and --model.")
        try:
            body = json.loads(response.data)
            choice, usage = body["choices"][0], body.get("usage") or {}
            turn = choice["message"]
            texts = turn.get("content"), turn.get("reasoning_content") or turn.get("reasoning")
            text, reasoning = (
                self._redact(text, _SHORTEST_KEY_IN_A_REPLY) if isinstance(text, str) else "" for text in texts
            )
            tokens = None if usage.get("completion_tokens") is None else int(usage["completion_tokens"])
        except (AttributeError, LookupError, TypeError, ValueError):
            raise NoAnswer(f"the answer is not a chat completion ({self._describe(response)})") from None
        return Completion(
            text, reasoning, bool(turn.get("tool_calls")), choice.get("finish_reason") == "length", tokens
        )

    def _describe(self, response: urllib3.HTTPResponse) -> str:
        """Returns the status and the start of the body on one line, without the key."""
        body = response.data.decode(errors="replace")
        with suppress(ValueError):
            body = json.dumps(json.loads(body), ensure_ascii=False)  # It may have escaped a character of the key.
        body = " ".join(self._redact(body).split())
        return f"HTTP {response.status}: {body:.300}".removesuffix(": ")

    def _redact(self, text: str, shortest: int = _SHORTEST_KEY) -> str:
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= shortest else text


def without_nulls(request: Json) -> Json:
    """Returns ``request`` without the fields that a user has taken out, by setting them to null."""
    return {name: value for name, value in request.items() if value is not None}


def _completions_url(text: str) -> Url:
    """Returns the chat completions URL for ``--endpoint``. No message quotes ``text``, since it may hold a secret."""
    try:
        url = parse_url(text)
    except LocationParseError:
        url = Url()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError("--endpoint must be a whole address, such as http://localhost:8000/v1.")
    if url.auth:
        raise UserError("--endpoint holds a name or a password. Put the key in a variable, and give --key-variable.")
    return url._replace(path=(url.path or "").rstrip("/").removesuffix(_PATH) + _PATH, fragment=None)


def _read_key(variable: str) -> str:
    """Returns the API key from the environment. No message quotes ``variable``, which may be the key, by mistake."""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UserError("--key-variable must be the name of an environment variable that is set, without a $.")
    if not re.fullmatch(r"[ -~]+", key) or re.search(r'["\\]', key):
        raise UserError("The variable that --key-variable names holds a line end, a quote or the like. Check the key.")
    return key


def _pool_manager(url: Url, connections: int) -> urllib3.PoolManager:
    """Returns connections to ``url``, through the proxy that requests finds for it in the environment, if any.

    A `requests.Session` is not used, because it would also send the credentials in ~/.netrc, quote the URL's query in
    its errors, and trust certifi's certificates instead of the system's.
    """
    transport = HTTPAdapter(pool_maxsize=connections)
    proxy = get_environ_proxies(url.url).get(str(url.scheme))
    if not proxy:
        return transport.poolmanager
    try:
        return transport.proxy_manager_for(proxy if "://" in proxy else f"http://{proxy}")
    except (HTTPError, ValueError):
        raise UserError(f"The variable {url.scheme}_proxy is not the address of an HTTP proxy.") from None
