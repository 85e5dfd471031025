"""The one way to read a cell as a list, however JSON, Python or NumPy wrote it."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

_BRACKETED = re.compile(r"(?s)\[.*\]|\(.*\)|\{.*\}|(set|array)\(.*\)")
_TOKEN = re.compile(
    r"""(?sx)
      (?P<value> '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" | [\w.+-]+ )
    | (?P<opening> [\[({] )
    | (?P<closing> [\])}] )
    | (?P<space> \s+ )
    | .
    """
)
_WRAPPERS = re.compile(r"array|np\.\w+")  # as in array([1, 2]) and np.str_('a')
_NAMED_VALUES = {"nan": math.nan, "np.True_": True, "np.False_": False}
_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def as_list(cell: Any) -> list[Any] | None:
    """Return the items of a cell that is a list or spells one, or else None.

    It may be spelt ["a", "b"], ['a', 'b'], ('a', 'b'), {'a', 'b'} or, by NumPy, ['a' 'b'].
    """
    if isinstance(cell, str) and _BRACKETED.fullmatch(cell.strip()):
        cell = _parse_literal(cell.strip())
    if isinstance(cell, list):
        return cell
    return None


def is_broken_list(cell: Any) -> bool:
    """Tell whether a cell opens like a list of strings or numbers, yet cannot be read as one.

    Such are ['a', 'b' and NumPy's abridged [1 2 ... 9]. The text "[sic] a word" is not.
    """
    if not isinstance(cell, str) or as_list(cell) is not None:
        return False
    return bool(re.match(r"""\s*\[(b?['"]|[-\d.,\s]+\.\.\.)""", cell))


def _parse_literal(text: str) -> Any:
    """Return the value that a text spells in JSON or Python, or None if it spells none."""
    with suppress(*_NOT_A_LITERAL):
        return json.loads(text)
    with suppress(*_NOT_A_LITERAL), warnings.catch_warnings(action="ignore"):  # of odd escapes
        # As the only item of a list, since (1), (2) would otherwise pass for one tuple.
        [value] = _evaluate(ast.parse(f"[{_insert_commas(text)}]", mode="eval").body)
        return value
    return None


def _insert_commas(text: str) -> str:
    """Put commas where NumPy has only spaces, since Python would read 'a' 'b' as 'ab'."""
    if not text.startswith("["):
        return text
    pieces = []
    follows_item = False
    follows_space = False
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if follows_item and follows_space and kind in ("value", "opening"):
            pieces.append(",")
        pieces.append(token[0])
        follows_space = kind == "space"
        if not follows_space:
            follows_item = kind in ("value", "closing")
    return "".join(pieces)


def _evaluate(node: ast.expr | None) -> Any:
    """Return the value of a literal, without running code. Tuples and sets become lists."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp():
            return ast.literal_eval(node)
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [_evaluate(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_evaluate, keys), map(_evaluate, values), strict=True))
        case ast.Call(func=name, args=[inner]) if _WRAPPERS.fullmatch(ast.unparse(name)):
            return _evaluate(inner)
        case ast.Call(func=ast.Name(id="set"), args=[]):
            return []
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _NAMED_VALUES:
            return _NAMED_VALUES[ast.unparse(node)]
    raise ValueError("It is no literal.")
