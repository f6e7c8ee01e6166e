"""Checks examples/kubernetes against the operators' own schemas. It needs the jsonschema package.

    python -m scripts.check_manifests CRD.yaml...

The files are CustomResourceDefinitions, as `kubectl get crd -o yaml` prints them, or from the operators' repositories:
manifests/base/crds in kubeflow/trainer (v1.9 for PyTorchJob), and config/crd/volcano/bases in volcano-sh/volcano.
Like kubectl, it refuses an unknown field. It does not run the schemas' CEL rules or the operators' webhooks.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jsonschema import Draft4Validator

MANIFESTS = Path(__file__).parents[1] / "examples/kubernetes"
Schema = dict[str, Any]


def documents(path: Path) -> Iterator[dict[str, Any]]:
    for document in filter(None, yaml.safe_load_all(path.read_text())):
        yield from document["items"] if document["kind"] == "List" else [document]


def strict(schema: Schema) -> Schema:
    """Returns ``schema`` with unknown fields forbidden wherever it lists the known ones."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: strict(field) for name, field in schema["properties"].items()}
        schema.setdefault("additionalProperties", bool(schema.get("x-kubernetes-preserve-unknown-fields")))
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = strict(schema[key])
    return schema


def read_schemas(paths: list[Path]) -> dict[tuple[str, str], Schema]:
    """Returns the schema of each (apiVersion, kind)."""
    schemas = {}
    for definition in (document["spec"] for path in paths for document in documents(path)):
        for version in definition["versions"]:
            key = f"{definition['group']}/{version['name']}", definition["names"]["kind"]
            schemas[key] = strict(version["schema"]["openAPIV3Schema"])
    return schemas


def main(paths: list[Path]) -> None:
    if not paths:
        sys.exit(__doc__)
    schemas, outcomes = read_schemas(paths), []
    for path in sorted(MANIFESTS.glob("*.yaml")):
        for manifest in documents(path):
            title = f"{path.name}, {manifest['kind']}"
            if schema := schemas.get((manifest["apiVersion"], manifest["kind"])):
                errors = [f"{x.json_path}: {x.message}" for x in Draft4Validator(schema).iter_errors(manifest)]
                print(f"{title}: {'; '.join(errors) or 'valid'}")
                outcomes.append(not errors)
            else:
                print(f"{title}: skipped, since no file has its schema")
    sys.exit(0 if outcomes and all(outcomes) else 1)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
