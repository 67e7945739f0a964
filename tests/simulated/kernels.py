"""Runs the source of a `cupyx.jit` kernel, with a numpy vector for each value that differs between threads.

The arithmetic is in the kernel's own types, so int32 wraps as it would. An index outside an array is a hazard.
"""

import ast
import inspect
from functools import cache
from types import SimpleNamespace

import numpy as np

from simulated.arrays import ndarray
from simulated.streams import current
from simulated.timeline import DEVICE

_THREADS_AT_ONCE = 2**16


class Kernel:
    def __init__(self, function):
        (definition,) = ast.parse(inspect.getsource(function)).body
        self._name, self._body = function.__name__, definition.body
        self._parameters = [parameter.arg for parameter in definition.args.args]

    def __call__(self, grid, block, args):
        assert grid[0] > 0 and block[0] <= 1024, "an invalid configuration"
        assert all(isinstance(value, ndarray | np.generic) for value in args), "Python's int would become int64"
        values = [_Pointer(self._name, value) if isinstance(value, ndarray) else value for value in args]
        total = grid[0] * block[0]
        for start in range(0, total, _THREADS_AT_ONCE):
            threads = np.arange(start, min(start + _THREADS_AT_ONCE, total))
            scope = {"cupy": np, "jit": SimpleNamespace(grid=lambda _, threads=threads: threads)}
            _run(
                self._body,
                scope | {"min": np.minimum, "max": np.maximum, **dict(zip(self._parameters, values, strict=True))},
            )
        pointers = [value for value in values if isinstance(value, _Pointer)]
        DEVICE.touch(current().queue, [p.host for p in pointers], [p.host for p in pointers if p.is_written])


class _Pointer:
    def __init__(self, kernel, array):
        assert array.ndim == 1 and array.flags.c_contiguous
        self._kernel, self.host, self.is_written = kernel, array.host, False

    def __getitem__(self, index):
        return self.host[self._checked(index)]

    def __setitem__(self, index, value):
        self.host[self._checked(index)], self.is_written = value, True

    def _checked(self, index):
        if np.min(index) < 0 or np.max(index) >= len(self.host):
            DEVICE.report(f"the kernel {self._kernel} reaches outside an array")
            raise MemoryError("an illegal memory access was encountered")
        return index


def _run(statements, scope):
    for statement in statements:
        if isinstance(statement, ast.If):
            assert statement is statements[-1] and not statement.orelse, "threads that part cannot meet again here"
            taken = _evaluate(statement.test, scope)
            if taken.any():
                _run(statement.body, {name: v[taken] if isinstance(v, np.ndarray) else v for name, v in scope.items()})
        elif isinstance(statement, ast.For):
            for value in _evaluate(statement.iter, scope):
                scope[statement.target.id] = value
                _run(statement.body, scope)
        elif isinstance(statement, ast.AugAssign):  # not in place, since two names may hold one vector
            name = statement.target.id
            scope[name] = _evaluate(_expanded(statement), scope)
        else:
            exec(_compiled(statement), scope)


def _evaluate(expression, scope):
    if isinstance(expression, ast.UnaryOp) and isinstance(expression.op, ast.Not):
        return ~_evaluate(expression.operand, scope)
    return eval(_compiled(expression), scope)


@cache
def _expanded(statement):
    return ast.BinOp(ast.Name(statement.target.id, ast.Load()), statement.op, statement.value)


@cache
def _compiled(node):
    tree, mode = (ast.Expression(node), "eval") if isinstance(node, ast.expr) else (ast.Module([node], []), "exec")
    return compile(ast.fix_missing_locations(tree), __file__, mode)
