"""Sends many requests to an endpoint concurrently, and gives up early on one that answers none."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from nemo_mwpo.console import Progress, warn
from nemo_mwpo.errors import UserError
from nemo_mwpo.replies.endpoint import Endpoint, NoAnswer

_MAX_FAILURES_BEFORE_FIRST_RESULT = 8


def ask_all(
    endpoint: Endpoint, keys: Sequence[str], ask: Callable[[str], None], has_results: Callable[[], bool], result: str
) -> dict[str, NoAnswer]:
    """Calls ``ask``, which stores its own ``result``, for each key. Returns the failures of single requests, by key.

    On an error or an interrupt, the requests in flight are still awaited, since they may have been paid for.
    """
    failures: dict[str, NoAnswer] = {}
    errors: list[UserError] = []

    def ask_or_record_failure(key: str) -> None:
        try:
            ask(key)
        except NoAnswer as reason:
            failures[key] = reason
            if len(failures) >= max(_MAX_FAILURES_BEFORE_FIRST_RESULT, endpoint.connections) and not has_results():
                ending = "" if reason.text is None else f", but with {reason.text[-200:]!r}"
                raise UserError(f"None of the first requests gave a {result}. In the last, {reason}{ending}.") from None

    def work(key: str) -> None:
        try:
            if not endpoint.cancelled.is_set():
                ask_or_record_failure(key)
        except UserError as error:
            # The first failure ends the other threads' retries, whose own errors would hide it.
            errors.append(error)
            endpoint.cancelled.set()
            raise errors[0] from None

    pool = ThreadPoolExecutor(endpoint.connections)
    try:
        with Progress("Asking", len(keys), "requests") as progress:
            for future in as_completed([pool.submit(work, key) for key in keys]):
                future.result()
                progress.advance()
    except KeyboardInterrupt:
        warn("Waiting for the answers that are under way. The same command goes on from there.")
        raise
    except UserError as error:
        if not has_results():
            raise
        raise UserError(f"{error} The answers so far are kept, and the same command goes on from there.") from None
    finally:
        endpoint.cancelled.set()
        pool.shutdown(cancel_futures=True)
    return failures
