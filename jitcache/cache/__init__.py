"""Keys in, bytes out. This layer knows no compiler and no GPU."""
