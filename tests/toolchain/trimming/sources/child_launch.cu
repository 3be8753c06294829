extern __device__ int elsewhere(int);
__managed__ int launches;

__global__ void child(int *x) { *x = elsewhere(*x); }

__global__ void parent(int *x) {
    launches++;
    child<<<1, 32>>>(x);
}
