#include "backend/gpu/gpu.h"

void gpu_lower(Lowering *lowering)
{
    switch (lowering->kernel->kind) {
    default:
        fail(lowering->ctx, "this kind of kernel has no GPU skeleton");
    }
}
