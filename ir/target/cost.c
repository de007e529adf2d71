#include "ir/target/cost.h"

#include <math.h>

#include "ir/plan/matmul_limits.h"

/* The shares of the peak rates that a short kernel reaches. They are an H100's, as reached over peak in TB/s
 * and TFLOP/s, and stand for every GPU. */
static const double MEMORY_SHARE = 2.5 / 3.35, FMA_SHARE = 40.0 / 67, TENSOR_SHARE = 400.0 / 989;

enum { FLOPS_PER_FMA = 2 };

Work kernel_work(Context *ctx, const Kernel *kernel)
{
    Work work = {.bytes = (double)kernel_bytes(ctx, kernel)->max,
                 .flops = (double)kernel_flops(ctx, kernel)->max,
                 .kernel = kernel};
    VEC_EACH (s, kernel->scalars) {
        if ((*s)->kind != SCALAR_MATMUL)
            continue;
        work.is_fp8 |= dtype_is_storage((*s)->operands[0]->dtype);
        work.is_on_tensor_cores |= dtype_is_half((*s)->operands[0]->dtype) || work.is_fp8;
        work.f32_matmul = (*s)->operands[0]->dtype == DTYPE_F32 ? *s : work.f32_matmul;
    }
    return work;
}

static double peak_flop_rate(const Target *target, Work work)
{
    if (work.f32_matmul && target_allows_tf32(target, (MatmulUse)work.f32_matmul->number))
        return target->tensor_flop_rate / 2;
    if (work.f32_matmul &&
        (work.kernel->kind == KERNEL_MATMUL ? kernel_is_bf16x6(target, work.kernel)
                                            : attention_suits_bf16x6(target, work.kernel->extents)))
        return target->tensor_flop_rate / BF16X6_PRODUCTS;
    return work.is_on_tensor_cores ? (work.is_fp8 ? 2 : 1) * target->tensor_flop_rate : target->flop_rate;
}

Bound cost_bound(const Target *target, Work work)
{
    double moving = work.bytes / target->byte_rate, computing = work.flops / peak_flop_rate(target, work);
    return (Bound){fmax(moving, computing), computing > moving};
}

/* The two times add up, since a short kernel has too few waves for its loads to overlap its arithmetic. */
double cost_busy_time(const Target *target, Work work)
{
    double share = work.is_on_tensor_cores ? TENSOR_SHARE : FMA_SHARE;
    return work.bytes / (MEMORY_SHARE * target->byte_rate) +
           work.flops / (share * peak_flop_rate(target, work));
}

/* The model has no figures of a CPU's launches, so a CPU fuses as the default GPU does. */
static Target fusion_model(const Target *target)
{
    Target model = *target;
    if (!target->is_gpu)
        target_init(&model, TARGET_CUDA, NULL);
    return model;
}

/* The estimates are no finer than a power of two, and so GPUs of a similar balance get the same kernels. */
double cost_bytes_per_launch(const Target *target)
{
    Target model = fusion_model(target);
    return exp2(ceil(log2(model.byte_rate * model.launch_time)));
}

int cost_operations_per_byte(const Target *target)
{
    Target model = fusion_model(target);
    double operations = FMA_SHARE * model.flop_rate / FLOPS_PER_FMA;
    return (int)exp2(round(log2(operations / (MEMORY_SHARE * model.byte_rate))));
}

static int round_up(int value, int granule)
{
    return (value + granule - 1) / granule * granule;
}

Occupancy cost_occupancy(const Target *gpu, int threads, int registers, int shared_bytes)
{
    ASSERT(gpu->is_gpu && threads > 0 && registers > 0);
    int warps = round_up(threads, gpu->warp_size) / gpu->warp_size;
    int warp_registers = round_up(registers * gpu->warp_size, gpu->register_granule);
    int partition_warps = gpu->sm_registers / gpu->sm_partitions / warp_registers;
    int block_bytes = round_up(shared_bytes + gpu->reserved_shared_bytes, gpu->shared_granule);
    Occupancy limits[] = {{.blocks = gpu->sm_warps / warps, .limit = "threads"},
                          {.blocks = gpu->sm_blocks, .limit = "blocks"},
                          {.blocks = partition_warps * gpu->sm_partitions / warps, .limit = "registers"},
                          {.blocks = gpu->sm_shared_bytes / block_bytes, .limit = "shared memory"}};
    Occupancy least = limits[0];
    for (int i = 1; i < COUNT_OF(limits); i++)
        if (limits[i].blocks < least.blocks)
            least = limits[i];
    least.percent = 100 * least.blocks * warps / gpu->sm_warps;
    return least;
}
