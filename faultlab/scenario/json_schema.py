"""The JSON Schema of a scenario file, for editors."""

from typing import Any

from faultlab.scenario.model import Scenario

_PLACEHOLDER = {"type": "string", "pattern": r"\$\{[\w.-]+\}"}


def schema() -> dict[str, Any]:
    """It knows the keys and their canonical spellings. Which keys go together is checked on loading."""
    result = Scenario.model_json_schema()
    for model in (result, *result["$defs"].values()):
        for key, value in model.get("properties", {}).items():
            model["properties"][key] = _as_written(value)
    result["description"] = "A faultlab scenario."
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **result}


def _as_written(value: dict[str, Any]) -> dict[str, Any]:
    """Any key may be left empty, or take its value from the matrix."""
    own = {key: item for key, item in value.items() if key not in ("title", "default")}
    forms = [form for form in own.get("anyOf", [own]) if form != {"type": "null"}]
    default = {} if value.get("default") in (None, [], "") else {"default": value["default"]}
    return {"anyOf": [*forms, _PLACEHOLDER, {"type": "null"}], **default}
