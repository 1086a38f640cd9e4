"""Guards on the Python state that a trace may have read: globals, closures, attributes and containers.

`watcher` follows the function as it runs, and tells `state` what it reads. `guards` compiles those reads into
one check for each call.
"""
