// The L1 distance between each row of `a` and each row of `b`. No tensor core helps with that, but the rows can be shared
// as in a matmul: a block keeps a tile of each in shared memory, and a thread keeps PATCH x PATCH sums in registers.
template <int TILE, int PATCH, int DEPTH>
__global__ void l1_distances(const float *a, const float *b, float *out, int m, int n, int k)
{
    constexpr int SIDE = TILE / PATCH; // threads along each axis of the block
    __shared__ float as[DEPTH][TILE + 1], bs[DEPTH][TILE + 1];
    size_t row = blockIdx.y * TILE, column = blockIdx.x * TILE;
    float sums[PATCH][PATCH] = {};
    for (int first = 0; first < k; first += DEPTH) {
        for (int i = threadIdx.y * SIDE + threadIdx.x; i < TILE * DEPTH; i += SIDE * SIDE) {
            int r = i / DEPTH, d = i % DEPTH;
            as[d][r] = row + r < m && first + d < k ? a[(row + r) * k + first + d] : 0;
            bs[d][r] = column + r < n && first + d < k ? b[(column + r) * k + first + d] : 0;
        }
        __syncthreads();
        for (int d = 0; d < DEPTH; d++)
            for (int i = 0; i < PATCH; i++)
                for (int j = 0; j < PATCH; j++)
                    sums[i][j] += fabsf(as[d][threadIdx.y + i * SIDE] - bs[d][threadIdx.x + j * SIDE]);
        __syncthreads();
    }
    for (int i = 0; i < PATCH; i++) {
        for (int j = 0; j < PATCH; j++) {
            size_t r = row + threadIdx.y + i * SIDE, c = column + threadIdx.x + j * SIDE;
            if (r < m && c < n)
                out[r * n + c] = sums[i][j];
        }
    }
}
