"""``nemo-mwpo aligner``: reads the arguments, then runs our training script or the user's."""

import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import yaml
from hydra.errors import HydraException

from nemo_mwpo import cache
from nemo_mwpo.aligner import register
from nemo_mwpo.aligner.config.compose import RUN_KEYS, compose_config
from nemo_mwpo.aligner.config.method_keys import read_method, translate
from nemo_mwpo.aligner.config.ranks import start_ranks
from nemo_mwpo.aligner.config.services import DATA_KEY, MLFLOW, refuse_secrets
from nemo_mwpo.aligner.nemo_setup import prepare_nemo_quietly, require_nemo_aligner
from nemo_mwpo.cluster.environment import use_backend_for_ranks
from nemo_mwpo.config.compose import keys_of, parser_for
from nemo_mwpo.config.overrides import Override, parse_override
from nemo_mwpo.config.recipe import REPEAT_ALIGNER
from nemo_mwpo.data.settings import SHARED_DATA_KEYS
from nemo_mwpo.errors import UserError

_TEXT_KEYS = ("_dir", "_path", "dirpath", ".name", ".project", ".version", "_checkpoint", "template", "backend")
_DESCRIPTION = """Train in NeMo-Aligner. It needs pretrained_checkpoint.restore_from_path and model.data.data_prefix.
Any setting of the .nemo, such as model.tensor_model_parallel_size, is a key too."""


def main(arguments: list[str]) -> None:
    text = (files("nemo_mwpo.conf") / "aligner.yaml").read_text("utf-8")
    shared = tuple(f"data.{name}" for name in SHARED_DATA_KEYS)
    data = {f"model.{key}": row for key, row in keys_of("train").items() if key.startswith(shared)}
    theirs = {key: row for key, row in _yaml_keys(yaml.compose(text), text.splitlines()) if key not in RUN_KEYS}
    parser = parser_for("aligner", _DESCRIPTION, data | theirs)
    parser.add_argument("--script", type=Path, help="run this training script, with its own config, instead of ours")
    parser.add_argument("--config-path", "-cp", help="the folder of your own YAML")
    parser.add_argument("--config-name", "-cn", help="its name")
    parser.add_argument("--config-dir", "-cd", help="with --script: one more folder for Hydra to search")
    options = parser.parse_intermixed_args(arguments)
    if not options.script and any(text.startswith("recipe=") for text in options.overrides):
        raise UserError(f"recipe= is for `train`. {REPEAT_ALIGNER}")
    require_nemo_aligner()
    overrides = translate([parse_override(text, _is_text) for text in options.overrides])
    # Here too, since a user's script may print its settings before the job's checks see them.
    refuse_secrets([override.value for override in overrides if override.key.startswith(DATA_KEY)])
    ours = {override.key: override.value for override in overrides if override.key in ("backend", "cache_dir")}
    overrides = [override for override in overrides if override.key not in ours]
    if ours.get("cache_dir"):
        os.environ[cache.VARIABLE] = ours["cache_dir"]
    wants_cpu = any(override.key == "trainer.accelerator" and override.value == "cpu" for override in overrides)
    backend = ours.get("backend") or ("cpu" if wants_cpu else "auto")

    if options.script:
        flags = ("config_path", "config_name", "config_dir")
        hydra_flags = [f"--{flag.replace('_', '-')}={value}" for flag in flags if (value := getattr(options, flag))]
        _run_script(options.script, hydra_flags, overrides, backend)
    elif options.config_dir:
        raise UserError("--config-dir is for --script. For a YAML of your own, give --config-path and --config-name.")
    else:
        _run_ours(options.config_path, options.config_name, overrides, backend)


def _is_text(key: str) -> bool:
    return key.endswith(_TEXT_KEYS) or key.startswith(MLFLOW)


def _yaml_keys(node: yaml.Node | None, lines: list[str], prefix: str = "") -> Iterator[tuple[str, tuple[object, str]]]:
    """Yields each dotted key with its value as written and the comment on its line, for --help."""
    for key, value in node.value if node else ():
        if isinstance(value, yaml.MappingNode):
            yield from _yaml_keys(value, lines, f"{prefix}{key.value}.")
        else:
            start, line = value.start_mark.column, lines[value.start_mark.line]
            yield prefix + key.value, (line[start : value.end_mark.column], line.partition(" # ")[2])


def _run_ours(folder: str | None, name: str | None, overrides: Sequence[Override], backend: str) -> None:
    """Trains with this package's own script, from the YAML that ``folder`` and ``name`` give or the default one."""
    # Whatever can be checked without NeMo is checked before its long import, and before there are ranks.
    config = compose_config(folder, name, overrides)
    typed = {override.key for override in overrides}
    read_method(config.model.dpo, typed)
    use_backend_for_ranks(backend, splits_layers=True)
    start_ranks(config.trainer)
    prepare_nemo_quietly()
    register()

    from nemo_mwpo.aligner.job import train

    train(config, typed)


def _run_script(script: Path, hydra_flags: list[str], overrides: Sequence[Override], backend: str) -> None:
    """Runs the user's Hydra script as ``__main__``, with the methods registered in NeMo-Aligner."""
    if not script.is_file():
        raise UserError(f"--script {script} is not a file.")
    use_backend_for_ranks(backend, splits_layers=True)
    register(backend)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print our messages as tracebacks
    # The script's own config lacks these.
    ours = [x for x in overrides if (x.key in RUN_KEYS or x.key.startswith(MLFLOW)) and not x.prefix]
    overrides = [Override("++", x.key, x.text) if x in ours else x for x in overrides]
    sys.argv = [str(script), *hydra_flags, *map(str, overrides)]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except HydraException as error:
        raise UserError(str(error)) from error
