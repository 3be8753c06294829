#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>

__device__ float total;

__global__ void blocks(float *x, int *keys) {
    using Load = cub::BlockLoad<int, 64, 2, cub::BLOCK_LOAD_TRANSPOSE>;
    using Sort = cub::BlockRadixSort<int, 64, 2>;
    __shared__ Load::TempStorage loading;
    __shared__ Sort::TempStorage sorting;
    int mine[2];
    Load(loading).Load(keys, mine);
    Sort(sorting).Sort(mine);
    cub::BlockScan<int, 64>().ExclusiveSum(mine[0], keys[threadIdx.x]);
    total = cub::BlockReduce<float, 64>().Sum(x[threadIdx.x]);
}

__global__ void warps(double *x) {
    __shared__ cub::WarpReduce<double>::TempStorage storage;
    *x = cub::WarpReduce<double>(storage).Sum(x[threadIdx.x]);
}
