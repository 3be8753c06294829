"""`Memcpy2D` against NumPy's slices. CUDA arrays and `Memcpy3D` are in tests/gpu."""

import numpy as np
import pytest
import standin

from jitcache import ArgumentError, LogicError, UsageError, driver, gpuarray


@standin.isolated
def test_a_rectangle_is_copied_and_checked():
    host, device, copy = np.arange(30, dtype="f").reshape(5, 6), gpuarray.zeros((3, 4), "f"), driver.Memcpy2D()
    copy.set_src_host(host)
    copy.src_pitch, copy.src_x_in_bytes, copy.src_y, copy.width_in_bytes, copy.height = 24, 8, 3, 12, 2
    with pytest.raises(UsageError, match="set_dst_device"):
        copy()
    with pytest.raises(ArgumentError, match="set_dst_host"):
        copy.set_dst_device(host)
    with pytest.raises(AttributeError):
        copy.width = 12
    copy.set_dst_device(device)
    copy.dst_pitch, copy.dst_x_in_bytes, copy.dst_y = 16, 4, 1
    wanted = np.zeros((3, 4), "f")
    wanted[1:, 1:] = host[3:, 2:5]
    for way in (True, driver.Stream()):
        device.fill(0)
        copy(way)
        np.testing.assert_array_equal(device.get(), wanted)
    for name, value, words in (("dst_y", 2, "byte 64 of dst"), ("src_y", 4, "of src"), ("src_pitch", 8, "less than")):
        setattr(copy, name, value)
        with pytest.raises(LogicError, match=words):
            copy()
