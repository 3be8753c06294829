"""Kernels that are generated from snippets of C++: elementwise, reduction and scan. They build like any other."""
