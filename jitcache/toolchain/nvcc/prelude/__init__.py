"""Preprocessing a source's headers once, and then only the text that follows them.

A source's prelude is `cuda_runtime.h`, which nvcc includes unasked, and the source up to its last `#include`. The rest
is its tail. `saving` stores the prelude's output with the macros that it leaves defined. `resuming` preprocesses only
the tail, starting from those macros, and joins the two outputs into the very bytes that a whole run would write.
"""
