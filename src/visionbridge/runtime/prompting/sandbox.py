"""Compiles a chat template as transformers does. A template is a program from the checkpoint, so it is sandboxed."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace


class TemplateRefusal(TemplateError):
    """The template itself refused the messages, by calling `raise_exception`."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Python calls some attributes that start with an underscore by itself, which the sandbox would not see."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a template may not set {name}")
        super().__setitem__(name, value)


def _namespace(*arguments: Any, **values: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*arguments, **values).items():
        namespace[name] = value
    return namespace


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusal(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        namespace=_namespace,
        dict=lambda *arguments, **values: dict(*arguments, **values),  # not the class, with its attributes
    )
    return environment.from_string(source)
