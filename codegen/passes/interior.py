"""Loop versioning: gives an unrolled nest a copy without predicates, for tiles that have no overhang."""

from __future__ import annotations

from dataclasses import replace

from tilefuse.codegen.kernel_ir import Body, For, Let, Predicated, Stmt, Store
from tilefuse.codegen.rewrite import bound_variables, expand, map_indices, predicated, walk, when
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Less


def _everywhere(condition: Expr, loops: list[For]) -> Expr | None:
    """A condition that holds only if this one does in every iteration."""
    if not isinstance(condition, Less):
        return None
    affine = algebra.linear(condition.a - condition.b, [loop.var for loop in loops])
    if affine is None or any(slope.vars for slope in affine[1].values()):
        return None
    worst = {loop.var: (loop.stop - 1) * int(affine[1][loop.var].lo > 0) for loop in loops}
    return algebra.substitute(condition, worst)


def with_interior(nest: Body) -> Body:
    loops, bound = [stmt for stmt in walk(nest) if isinstance(stmt, For)], bound_variables(nest)
    values = (stmt.value for stmt in walk(nest) if isinstance(stmt, Let | Store))
    predicates = (
        part
        for value in values
        if isinstance(value, Predicated)
        for part in algebra.conjuncts(value.condition)
    )
    tests = {predicate: _everywhere(predicate, loops) for predicate in predicates}
    known = {
        predicate: test
        for predicate, test in tests.items()
        if test is not None and test.vars.isdisjoint(bound)
    }
    if not known:
        return nest

    def unpredicated(e: Expr) -> Expr:
        parts = algebra.conjuncts(e) if any(node in known for node in e.walk()) else ()
        return algebra.all_of(p for p in parts if p not in known) if any(p in known for p in parts) else e

    def visit(stmt: Stmt) -> list[Stmt]:
        stmt = map_indices(stmt, unpredicated)
        if isinstance(stmt, Let | Store) and isinstance(value := stmt.value, Predicated):
            return [replace(stmt, value=predicated(value.condition, value.value, value.otherwise))]
        return [stmt]

    return when(algebra.all_of(known.values()), expand(nest, visit), nest)
