"""Size: an entry of `TensorView.shape`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Index
from tilefuse.fusion.ir.operators import OPS
from tilefuse.fusion.ops.context import Symbolic, current_call, error, op


def _arithmetic(name: str, *, reflected: bool = False) -> Callable[[Size, Any], Any]:
    """Makes an operator of Size.

    Between integers the result is a Size. With anything else, the size is a scalar operand.
    """

    def method(self: Size, other: Any) -> Any:
        exact = OPS.get(f"size_{name}") if _is_integer(other) else None
        function = exact or OPS[name]
        return function(other, self) if reflected else function(self, other)

    return method


def _comparison(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if _is_integer(other):
            return size_compare(name, self, other)
        return getattr(float(self), f"__{name}__")(other) if isinstance(other, float) else NotImplemented

    return method


def _is_integer(value: object) -> bool:
    return isinstance(value, int | Size) or (hasattr(value, "__index__") and not hasattr(value, "__len__"))


class Size(Symbolic):
    """An integer that follows the sizes of the inputs.

    Arithmetic keeps it symbolic. Comparing it, or asking for its value, specializes the fusion on the answer.
    """

    __array_ufunc__ = None

    def __init__(self, value: Index) -> None:
        self.fusion = current_call().fusion
        self.expr = algebra.expr(value)

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_divide"), _arithmetic("floor_divide", reflected=True)
    __mod__, __rmod__ = _arithmetic("remainder"), _arithmetic("remainder", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, int):
            return OPS["pow"](self, exponent)
        return size_pow(self, exponent) if exponent >= 0 else OPS["pow"](self, float(exponent))

    def __rpow__(self, base: Any) -> Any:
        return OPS["pow"](base, self)

    def __neg__(self) -> Size:
        return size_sub(0, self)

    def __index__(self) -> int:
        return size_value(self)

    def __bool__(self) -> bool:
        return size_compare("ne", self, 0)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(self.expr)


def as_expr(value: object, what: str = "a size") -> Expr:
    if isinstance(value, Size):
        return value.fusion.sizes.resolve(value.expr)
    if not isinstance(value, int):
        raise error(f"{what} must be an integer or an entry of a shape, but it is {value!r}.")
    return algebra.expr(value)


@op
def size_add(a: Size | int, b: Size | int) -> Size:
    return Size(as_expr(a) + as_expr(b))


@op
def size_sub(a: Size | int, b: Size | int) -> Size:
    return Size(as_expr(a) - as_expr(b))


@op
def size_mul(a: Size | int, b: Size | int) -> Size:
    return Size(as_expr(a) * as_expr(b))


@op
def size_pow(a: Size, exponent: int) -> Size:
    return Size(algebra.multiply(*[as_expr(a)] * exponent))


@op
def size_floor_divide(a: Size | int, b: Size | int) -> Size:
    sizes = current_call().fusion.sizes
    dividend, divisor = as_expr(a), as_expr(b)
    if not sizes.expect(algebra.at_most(0, divisor)):  # the algebra divides by positive numbers only
        dividend, divisor = -dividend, -divisor
    divisor = sizes.extent(divisor)
    if divisor == 0:
        raise error(f"the size {sizes.show(dividend)} is divided by zero.")
    return Size(dividend // divisor)


@op
def size_remainder(a: Size | int, b: Size | int) -> Size:
    return Size(as_expr(a) - size_floor_divide(a, b).expr * as_expr(b))


def _require_hint(e: Expr) -> int:
    hint = current_call().fusion.sizes.hint(e)
    if hint is None:
        raise error(
            f"the value of `{e}` is not known until the fusion runs, so Python cannot branch on it or "
            "convert it. Pass the size to ops as it is (`x / x.shape[-1]`, `ops.sqrt(x.shape[-1])`), declare "
            "it in define_tensor, or use tilefuse.jit, which traces again when the answer changes."
        )
    return hint


@op
def size_value(a: Size | int) -> int:
    value = _require_hint(as_expr(a))
    current_call().fusion.sizes.unify(as_expr(a), value)
    return value


@op
def size_compare(relation: str, a: Size | int, b: Size | int) -> bool:
    left, right = as_expr(a), as_expr(b)
    if relation in ("gt", "le"):
        left, right = right, left
    condition = algebra.equal(left, right) if relation in ("eq", "ne") else algebra.less(left, right)
    if left != right:
        # Without hints, a size may yet turn out to be 0 or 1, whatever the range of its variable says.
        _require_hint(left - right)
    return current_call().fusion.sizes.decide(condition) == (relation in ("eq", "lt", "gt"))
