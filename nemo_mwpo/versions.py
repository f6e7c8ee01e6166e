"""Finds the installed libraries' versions, and tells the user about those that are untested or too old."""

import platform
from collections.abc import Mapping, Sequence
from importlib import metadata

from packaging.version import Version

from nemo_mwpo.console import say

_PACKAGES = ("nemo-mwpo", "torch", "transformers", "megatron-core", "nemo-toolkit", "nemo-aligner")


def say_if_untested(tested: Mapping[str, Sequence[str]]) -> None:
    """Prints a note if an installed distribution is at none of its ``tested`` releases.

    "0.16" covers 0.16.1 too, but no development build. Only the first rank prints, so call this once the ranks exist,
    and before the imports that could fail.
    """
    untested = []
    for name, releases in tested.items():
        installed = _installed_version(name)
        if installed and not any(_is_in_series(Version(installed), Version(release)) for release in releases):
            untested.append(f"{name} {installed} (tested: {', '.join(releases)})")
    if untested:
        say(f"Note: this command has not been tested with {'; '.join(untested)}.")


def say_if_older(name: str, release: str, consequence: str) -> None:
    """Prints a note if the distribution ``name`` is older than ``release``, before which it works badly."""
    installed = _installed_version(name)
    if installed and Version(installed).release < Version(release).release:
        say(f"Note: with {name} {installed}, {consequence}. Upgrade it to {release} or later.")


def _installed_version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _is_in_series(found: Version, series: Version) -> bool:
    return not found.is_prerelease and found.release[: len(series.release)] == series.release


def versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed packages that can change a run's result."""
    installed = {name: found for name in _PACKAGES if (found := _installed_version(name))}
    return {"python": platform.python_version(), **installed}
