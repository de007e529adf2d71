#include "backend/gpu/gpu.h"

void gpu_lower(Lowering *lowering)
{
    switch (lowering->kernel->kind) {
    case KERNEL_POINTWISE:
        gpu_pointwise(lowering);
        break;
    case KERNEL_REDUCE:
        gpu_reduce(lowering);
        break;
    case KERNEL_SCAN:
        gpu_scan(lowering);
        break;
    case KERNEL_SORT:
        gpu_sort(lowering);
        break;
    case KERNEL_MATMUL:
        gpu_general_matmul(lowering);
        break;
    case KERNEL_ATTENTION:
        gpu_general_attention(lowering);
        break;
    }
}
