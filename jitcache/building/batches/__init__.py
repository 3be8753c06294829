"""`build_many`: many builds at once, here or on the workers of an executor."""
