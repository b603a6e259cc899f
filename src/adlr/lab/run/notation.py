"""How a user names an optimizer: `NAME[:RULE][,option=value...]`."""

import ast
import json
from typing import Any

from adlr.lab.errors import InputError

WORDS = {"true": True, "false": False}


def parse(text: str) -> tuple[str, str | None, dict[str, Any]]:
    """The name, the rule and the options. Values are literals or bare words, and never run."""
    head, _, tail = text.partition(",")
    name, _, rule = head.strip().partition(":")
    try:
        call = ast.parse(f"options({tail})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise ValueError("an option has no name")
        options = {keyword.arg: _value(keyword.value) for keyword in call.keywords}
        return name, rule or None, json.loads(json.dumps(options, allow_nan=False))
    except (SyntaxError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot read the optimizer {text!r}: write it as in adamw,weight_decay=0.1"
        ) from error


def _value(node: ast.expr) -> Any:
    return WORDS.get(node.id, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
