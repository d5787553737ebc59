"""Writes the table in config.md from the schema: python docs/generate_config.py"""

import ast
import inspect
import itertools
import json
import typing
from pathlib import Path

from zerojax.config.schema import Config, Section

PAGE = Path(__file__).with_name("config.md")
START = "| key | default | meaning |\n|---|---|---|\n"


def rows(section, prefix=""):
    body = ast.parse(inspect.getsource(section)).body[0].body
    pairs = (pair for pair in itertools.pairwise(body) if [*map(type, pair)] == [ast.AnnAssign, ast.Expr])
    meanings = {field.target.id: " ".join(text.value.value.split()) for field, text in pairs}
    for name, field in section.model_fields.items():
        if not isinstance(field.default, Section):
            is_choice = typing.get_origin(field.annotation) is typing.Literal
            others = [
                f"`{option}`" for option in typing.get_args(field.annotation) if is_choice and option != field.default
            ]
            default = json.dumps(field.default).replace('"', "") + (f"; or {', '.join(others)}" if others else "")
            yield f"| `{prefix}{name}` | {default} | {meanings[name]} |\n"
        for kind in (field.annotation, *typing.get_args(field.annotation)) if name != "rules" else ():
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from rows(kind, f"{prefix}{name}.")


def page():
    return PAGE.read_text("utf-8").partition(START)[0] + START + "".join(rows(Config))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
