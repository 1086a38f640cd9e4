"""Integer expressions for sizes, indices and conditions, with their algebra."""

from tilefuse.fusion.index import algebra, printer  # noqa: F401  (they give Expr its operators and its repr)
