// A tiled matmul of square float matrices. A block makes a BM by BN tile of c, BK steps of the sum at a time, and each
// of its threads makes TM by TN of that. Launch it with block=(BN / TN, BM / TM), and a grid that covers c.
#ifndef UNROLL
#define UNROLL BK  // How far the loop over a step is unrolled.
#endif
#ifndef PAD_A
#define PAD_A 4  // The floats by which the rows of the tiles are padded, against bank conflicts.
#endif
#ifndef PAD_B
#define PAD_B 0
#endif
#ifndef MIN_BLOCKS
#define MIN_BLOCKS 1  // How many blocks must fit on a multiprocessor, which limits the registers.
#endif

constexpr int COLUMNS = BN / TN, ROWS = BM / TM, THREADS = COLUMNS * ROWS, UNROLLED = UNROLL;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
matmul(const float* a, const float* b, float* c, int n) {
    __shared__ float a_tile[BK][BM + PAD_A], b_tile[BK][BN + PAD_B];
    int top = blockIdx.y * BM, left = blockIdx.x * BN, thread = threadIdx.y * COLUMNS + threadIdx.x;
    float sums[TM][TN] = {};
    for (int start = 0; start < n; start += BK) {
        for (int i = thread; i < BM * BK; i += THREADS) {
            int row = top + i / BK, k = start + i % BK;
            a_tile[i % BK][i / BK] = row < n && k < n ? a[(size_t)row * n + k] : 0;
        }
        for (int i = thread; i < BK * BN; i += THREADS) {
            int k = start + i / BN, column = left + i % BN;
            b_tile[i / BN][i % BN] = k < n && column < n ? b[(size_t)k * n + column] : 0;
        }
        __syncthreads();
#pragma unroll UNROLLED
        for (int k = 0; k < BK; k++)
            for (int i = 0; i < TM; i++)
                for (int j = 0; j < TN; j++)
                    sums[i][j] += a_tile[k][threadIdx.y * TM + i] * b_tile[k][threadIdx.x + j * COLUMNS];
        __syncthreads();
    }
    for (int i = 0; i < TM; i++)
        for (int j = 0; j < TN; j++) {
            int row = top + threadIdx.y * TM + i, column = left + threadIdx.x + j * COLUMNS;
            if (row < n && column < n) c[(size_t)row * n + column] = sums[i][j];
        }
}
