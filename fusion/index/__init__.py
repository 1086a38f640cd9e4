"""Integer expressions for sizes, indices and conditions, with their algebra."""

from tilefuse.fusion.index import expr  # noqa: F401  (first: it loads the algebra that its operators call)
