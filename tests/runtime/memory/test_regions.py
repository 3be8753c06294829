import numpy as np
import standin

from jitcache.runtime.cuda.device import current_context
from jitcache.runtime.memory.allocation import mem_alloc
from jitcache.runtime.memory.regions import Region, copy_region


@standin.isolated
def test_any_view_is_copied_and_put_back_without_its_gaps():
    current_context()
    random, memory = np.random.default_rng(0), [mem_alloc(4 * 360) for _ in range(2)]
    base, packed = (standin.floats(int(each), 360) for each in memory)
    for _ in range(300):
        base[:] = np.arange(360)
        steps = [slice(random.integers(2), None, random.choice([1, 1, 2, 5, -1, -2])) for _ in range(4)]
        view = base.reshape(3, 4, 5, 6)[tuple(steps)].transpose(random.permutation(4))
        shown = np.broadcast_to(view[:, None], (len(view), random.integers(1, 3), *view.shape[1:]))
        region = Region(shown.ctypes.data, shown.shape, shown.strides, 4)
        copy, original = region.packed_at(int(memory[1])), view.copy()
        copy_region(copy, region, 0)
        start = packed[(copy.address - int(memory[1])) // 4 :]
        assert region.packed_size == view.nbytes
        assert (np.lib.stride_tricks.as_strided(start, copy.shape, copy.strides) == shown).all()
        base[:] = -1
        copy_region(region, copy, 0)
        assert (view == original).all()
        assert (base != -1).sum() == view.size
