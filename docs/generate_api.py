"""Writes docs/api.md from the signatures and docstrings of the public names."""

import argparse
import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

OUTPUT_PATH = Path(__file__).with_name("api.md")
PACKAGES = ("sb3_dueling_per", "doom_envs")
# The names to document in each module. `None` selects its `__all__`, or else all the public names that it defines.
MODULES = {
    "sb3_dueling_per": None,
    "sb3_dueling_per.algorithm": None,
    "sb3_dueling_per.losses": None,
    "sb3_dueling_per.policies": None,
    "sb3_dueling_per.checkpoint": ["DamagedCheckpointError"],
    "sb3_dueling_per.config.settings": ["read_settings", "select_policy", "build_model_kwargs"],
    "doom_envs": None,
    "doom_envs.env": ["DoomEnv"],
    "doom_envs.vec_env": ["ThreadedVecEnv"],
}
HEADER = """# API reference

`make docs` generates this page from the docstrings. Members that are inherited from Stable-Baselines3, Gymnasium or
PyTorch are listed only where this package documents a difference."""
MAX_LINE_LENGTH = 100


def list_public_names(module: Any) -> list[str]:
    return getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)))
        and value.__module__ == module.__name__
    ]


def parse_definition(value: Any) -> Any:
    """Return the syntax tree of a class or function, whose defaults and annotations read as they were written."""
    return ast.parse("if True:\n" + textwrap.indent(inspect.getsource(value), " ")).body[0].body[0]


def format_parameter(parameter: ast.arg, default: ast.expr | None = None) -> str:
    return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")


def format_signature(name: str, function: Any) -> str:
    definition = parse_definition(function)
    arguments = definition.args
    positional = [
        argument for argument in arguments.posonlyargs + arguments.args if argument.arg not in ("self", "cls")
    ]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(format_parameter, positional, defaults, strict=True))
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append(f"*{format_parameter(arguments.vararg)}" if arguments.vararg else "*")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    if arguments.kwarg:
        parameters.append(f"**{format_parameter(arguments.kwarg)}")
    suffix = f" -> {ast.unparse(definition.returns)}" if definition.returns and definition.name != "__init__" else ""
    signature = f"{name}({', '.join(parameters)}){suffix}"
    if len(signature) > MAX_LINE_LENGTH:
        signature = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){suffix}"])
    return f"```py\n{signature}\n```"


def format_docstring(value: Any) -> str:
    """Convert the docstring of `value`, with its `:param:`, `:return:` and `:raises:` fields, to Markdown."""
    text = ast.get_docstring(parse_definition(value)) or ""
    text = re.sub(r"^:(?:param|ivar) (\S+):", r"- `\1`:", text, flags=re.MULTILINE)
    text = re.sub(r"^:raises (\S+):", r"- Raises `\1`:", text, flags=re.MULTILINE)
    return re.sub(r"^:returns?:", "- Returns:", text, flags=re.MULTILINE)


def format_class(name: str, cls: type) -> Iterator[str]:
    definition = parse_definition(cls)
    yield format_docstring(cls)
    if definition.bases:
        yield f"Bases: {', '.join(f'`{ast.unparse(base)}`' for base in definition.bases)}."
    if issubclass(cls, tuple):
        lines = inspect.getsource(cls).splitlines()
        fields = [lines[node.lineno - 1].strip() for node in definition.body if isinstance(node, ast.AnnAssign)]
        yield "\n".join(["```py", *fields, "```"])
        return
    for member_name, member in vars(cls).items():
        is_property = isinstance(member, property | cached_property)
        function = (getattr(member, "fget", None) or member.func) if is_property else inspect.unwrap(member)
        if not inspect.isfunction(function) or not function.__module__.startswith(PACKAGES):
            continue
        is_undocumented_override = not function.__doc__ and any(hasattr(base, member_name) for base in cls.__bases__)
        if member_name == "__init__":
            yield from (format_signature(name, function), format_docstring(function))
        elif not member_name.startswith("_") and not is_undocumented_override:
            yield f"#### `{name}.{member_name}`" + " (property)" * is_property
            yield "" if is_property else format_signature(member_name, function)
            yield format_docstring(function)


def generate_page() -> str:
    paragraphs = [HEADER]
    for module_name, names in MODULES.items():
        module = import_module(module_name)
        paragraphs.append(f"## `{module_name}`")
        for name in names or list_public_names(module):
            value = inspect.unwrap(getattr(module, name))
            paragraphs.append(f"### `{name}`")
            if inspect.isclass(value):
                paragraphs += format_class(name, value)
            else:
                paragraphs += [format_signature(name, value), format_docstring(value)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is outdated")
    if not parser.parse_args().check:
        OUTPUT_PATH.write_text(generate_page(), encoding="utf-8")
    elif OUTPUT_PATH.read_text(encoding="utf-8") != generate_page():
        parser.exit(1, "docs/api.md is outdated: run `make docs`\n")
