#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

namespace cg = cooperative_groups;

__global__ void tiles(float *x, int *n) {
    __shared__ float staged[128];
    auto block = cg::this_thread_block();
    auto tile = cg::tiled_partition<16>(block);
    memcpy_async(block, staged, x, sizeof staged);  // These are found by argument-dependent lookup.
    wait(block);
    x[0] = reduce(tile, staged[block.thread_rank()], cg::plus<float>()) + tile.shfl_down(x[1], 1);
    if (*n & 1) *n = inclusive_scan(cg::coalesced_threads(), *n) + labeled_partition(tile, *n).size();
}

__global__ void grid(int *x) {
    cg::this_grid().sync();
    *x = cg::this_grid().thread_rank() + cg::this_cluster().num_blocks();
}
