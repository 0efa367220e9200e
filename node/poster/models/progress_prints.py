"""Recognise an `if` that only prints, such as one that reports every thousandth call."""

import ast
import linecache
from types import FrameType

_LOG_METHODS = ("debug", "info", "warning", "warn")


def only_decides_on_printing(frame: FrameType) -> bool:
    """Whether a frame is in the condition of an `if` whose branches only print or log."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # A notebook's cell need not be Python.
        return False
    return any(
        node.test.lineno <= frame.f_lineno <= (node.test.end_lineno or 0)
        and all(map(_prints, node.body + node.orelse))
        and not any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        for node in ast.walk(tree)
        if isinstance(node, ast.If)
    )


def _prints(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name("print"))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr=method))):
            return method in _LOG_METHODS
    return False
