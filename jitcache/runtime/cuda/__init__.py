"""The CUDA driver's own objects: devices, contexts, streams, events and loaded modules."""
