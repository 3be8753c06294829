"""Building host code. `objects` compiles one source, and `linking` makes a shared library of the objects.

Each source gets an entry for each function that Python may call. `exports` chooses those, `entries` writes their C++,
and `signatures` reads their types from the object's symbols. `steps` runs the compilers.
"""
