"""Graph passes. Each makes a new fusion with the rewriter, and `pipeline` lists them in order."""
