"""Checks a file from `toolgate audit export --format ocsf` against the published OCSF schema."""

import json
import sys
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema


def validator_for(event: dict[str, Any]) -> Draft202012Validator:
    """The schema of the version, class and profiles that an event names."""
    ocsf = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=event["metadata"]["version"]))
    name: str = ocsf.lookup_class_name_from_uid(class_uid=event["class_uid"])
    return Draft202012Validator(ocsf.get_class_schema(class_name=name, profiles=event["metadata"]["profiles"]))


def main(path: Path) -> None:
    events: list[dict[str, Any]] = [json.loads(line) for line in path.read_text().splitlines()]
    validator = validator_for(events[0])
    for event in events:
        validator.validate(event)
    print(f"{len(events)} events are valid")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
