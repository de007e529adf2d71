#include "backend/cpu/cpu.h"

void cpu_lower(Lowering *lowering)
{
    switch (lowering->kernel->kind) {
    case KERNEL_HANDWRITTEN:
        UNREACHABLE();
    case KERNEL_POINTWISE:
        cpu_pointwise(lowering);
        break;
    case KERNEL_REDUCE:
        cpu_reduce(lowering);
        break;
    case KERNEL_RECURRENCE:
        UNREACHABLE();
    case KERNEL_SCAN:
        cpu_scan(lowering);
        break;
    case KERNEL_SORT:
        cpu_sort(lowering);
        break;
    case KERNEL_MATMUL:
        cpu_matmul(lowering);
        break;
    case KERNEL_ATTENTION:
    case KERNEL_B2B_MATMUL:
        cpu_attention(lowering);
        break;
    }
}
