"""Parses YAML settings and the numbers, Booleans and schedules in them."""

import re
from typing import Any

import yaml

_NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_CONSTANTS = yaml.SafeLoader.bool_values | {"none": None, "null": None}


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` and `1e5` as numbers, which YAML 1.1 does not, and rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen_keys:
                raise ValueError(f"{key.value!r} is set twice (line {key.start_mark.line + 1})")
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as numbers."""


for _yaml_class in (_Loader, _Dumper):
    _yaml_class.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"^{_NUMBER}$"), list("-+.0123456789"))


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Parse a YAML document. `source` names it in error messages."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"Cannot read {source}: {error}") from error


def format_yaml(data: Any) -> str:
    """Invert `parse_yaml`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False)


def parse_scalar(value: Any) -> Any:
    """Convert a string that spells a number, a Boolean or `None`. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    return float(value) if re.fullmatch(_NUMBER, value) else _CONSTANTS.get(value.lower(), value)


def parse_schedule_endpoints(key: str, text: str) -> tuple[float, float]:
    """Return the start and end of the setting `key`: (5e-4, 0) for `lin_5e-4`, and (0.4, 1) for `lin_0.4_1`."""
    match = re.fullmatch(r"lin(?:ear)?_([^_]+)(?:_([^_]+))?", text)
    if not match or not all(re.fullmatch(_NUMBER, part) for part in match.groups("0")):
        raise ValueError(f"{key} must be a number, lin_START or lin_START_END, not {text!r}")
    return float(match[1]), float(match[2] or 0)
