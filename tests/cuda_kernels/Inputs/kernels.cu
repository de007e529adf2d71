#include <cuda_bf16.h>

extern "C" __global__ void scale(const float *x, float *y, float k, int n)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n)
        y[i] = x[i] * k;
}

// Every kind of number, a null pointer, and two results.
static __global__ void numbers(double *values, long long *integers, float f, double d, __nv_bfloat16 h, float whole, bool b,
                               short s, unsigned u, long long l, const void *null)
{
    values[0] = f, values[1] = d, values[2] = float(h), values[3] = whole;
    integers[0] = b, integers[1] = s, integers[2] = u, integers[3] = l, integers[4] = null == nullptr;
}

namespace rows {
// A block for each row of each matrix, with a thread for each column, and more shared memory than a launch gets unasked.
template <class T> __global__ void flip(const T *x, T *y)
{
    extern __shared__ char room[];
    T *row = (T *)(room + 60000);
    int start = (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.x;
    row[threadIdx.x] = x[start + threadIdx.x];
    __syncthreads();
    y[start + threadIdx.x] = row[blockDim.x - 1 - threadIdx.x];
}
} // namespace rows

__global__ void count(const long long *ids, int *counts)
{
    atomicAdd(&counts[ids[blockIdx.x]], 1);
}

__device__ float helper(float x)
{
    return x;
}
