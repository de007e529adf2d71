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
    default:
        fail(lowering->ctx, "this kind of kernel has no GPU skeleton");
    }
}
