"""Guards on the Python state that a trace may have read: globals, closures, attributes and containers.

`bytecode` lists what a function's code reads. `reach` follows those reads through live objects, and through
every function that it meets on the way. `guards` compiles what it found into one check for each call.
"""
