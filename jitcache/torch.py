"""Kernels inside `torch.compile`. After `import jitcache.torch`, a launch traces as it is written.

On fake tensors, a launch then checks its arguments and does nothing. This module has no names of its own.
"""

from jitcache.frameworks.pytorch import dynamo, ops
from jitcache.notebook.names import KernelFamily

__all__: list[str] = []

if "_library" not in globals():  # A reload, as by a notebook's autoreload, must not define the operators again.
    _library = ops.define()
    dynamo.install()
    dynamo.trace_family(KernelFamily)
