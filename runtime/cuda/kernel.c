/* Launches the kernel of one step, with its parameters and attributes. */
#include "runtime/cuda/gpu.h"

#include "runtime/base/error.h"

#include <inttypes.h>
#include <string.h>

enum { WARP_SIZE = 32 };

/* Except for f32, TMA only copies, so the map's type need only have the element's width. A map of no elements
 * can be neither encoded nor used. */
static TgStatus encode_map(const TgContext *context, const TgTensorMap *map, TgCuTensorMap *encoded,
                           TgError *error)
{
    static const int types[] = {
        [1] = TG_CU_MAP_U8, [2] = TG_CU_MAP_U16, [4] = TG_CU_MAP_U32, [8] = TG_CU_MAP_U64};
    static const uint8_t swizzles[] = {[0] = TG_CU_SWIZZLE_NONE,
                                       [32] = TG_CU_SWIZZLE_32,
                                       [64] = TG_CU_SWIZZLE_64,
                                       [128] = TG_CU_SWIZZLE_128};
    uint64_t sizes[TG_MAX_MAP_RANK], strides[TG_MAX_MAP_RANK] = {0};
    uint32_t box[TG_MAX_MAP_RANK], steps[TG_MAX_MAP_RANK];
    memset(encoded, 0, sizeof *encoded);
    for (int axis = 0; axis < map->rank; axis++) {
        sizes[axis] = (uint64_t)tg_context_size(context, map->sizes[axis]);
        if (sizes[axis] == 0)
            return TG_OK;
        if (axis > 0)
            strides[axis - 1] = (uint64_t)tg_context_size(context, map->stride_bytes[axis]);
        box[axis] = (uint32_t)map->box[axis];
        steps[axis] = 1;
    }
    char *address =
        (char *)tg_context_address(context, map->buffer) + tg_context_size(context, map->offset_bytes);
    return TG_CUDA(tg_driver_of(context), error, cuTensorMapEncodeTiled, encoded,
                   map->dtype == TG_DTYPE_F32 ? TG_CU_MAP_TF32 : types[tg_element(map->dtype)->bytes],
                   (uint32_t)map->rank, address, sizes, strides, box, steps, TG_CU_INTERLEAVE_NONE,
                   swizzles[map->swizzle_bytes], TG_CU_L2_PROMOTION_128, TG_CU_FILL_ZERO);
}

static TgStatus set_parameters(TgContext *context, const TgStep *step, TgError *error)
{
    const TgImage *image = context->image;
    TgGpuLauncher *launcher = context->launcher;
    const TgArgument *arguments = tg_span(image, step->arguments);
    tg_context_arguments(context, step);
    for (uint32_t i = 0; i < step->arguments.count; i++) {
        launcher->parameters[i] = &context->words[i];
        if (arguments[i].kind != TG_ARGUMENT_TENSOR_MAP)
            continue;
        launcher->parameters[i] = &launcher->maps[i];
        TG_TRY(encode_map(context, tg_tensor_map(image, arguments[i].index), &launcher->maps[i], error));
    }
    return TG_OK;
}

static void say_shape(const TgCuLaunch *launch, TgError *error)
{
    const unsigned *grid = launch->grid, *block = launch->block;
    tg_say_more(error, "\nwith a grid of [%u, %u, %u], a block of [%u, %u, %u] and %u bytes of shared memory",
                grid[0], grid[1], grid[2], block[0], block[1], block[2], launch->shared_bytes);
}

/* Sets the grid, the block and the shared memory. The driver checks them against the kernel's limits. */
static TgStatus set_shape(const TgContext *context, const TgStep *step, TgCuLaunch *launch, TgError *error)
{
    const TgKernel *kernel = tg_kernel(context->image, step->kernel);
    int64_t blocks = tg_context_size(context, step->blocks);
    int64_t shape[TG_SHAPE_COUNT] = {blocks, 1, 1, kernel->threads, 1, 1, kernel->shared_bytes};
    for (uint32_t i = 0; i < step->shape.count; i++)
        shape[i] = tg_context_size(context, tg_index_at(context->image, step->shape, i));
    if (shape[TG_SHAPE_MISFIT])
        return TG_FAIL(error, TG_ERROR_ARGUMENT,
                       "at these sizes, argument %" PRId64 " does not fit the type of its parameter",
                       shape[TG_SHAPE_MISFIT]);
    for (int i = 0; i <= TG_SHAPE_SHARED; i++)
        if (shape[i] < 0 || shape[i] > INT32_MAX)
            return TG_FAIL(error, TG_ERROR_DEVICE, "%" PRId64 " is out of range for the size of a %s",
                           shape[i], i < TG_SHAPE_BLOCK ? "grid" : "block");
    for (int axis = 0; axis < TG_SHAPE_BLOCK; axis++) {
        launch->grid[axis] = (unsigned)shape[TG_SHAPE_GRID + axis];
        launch->block[axis] = (unsigned)shape[TG_SHAPE_BLOCK + axis];
    }
    launch->shared_bytes = (unsigned)shape[TG_SHAPE_SHARED];
    return TG_OK;
}

TgStatus tg_gpu_occupancy(TgContext *context, const TgStep *step, int *registers, double *share,
                          TgError *error)
{
    const TgGpu *gpu = (const TgGpu *)context->device;
    TgCuHandle function = gpu->kernels[step->kernel].function;
    TgCuLaunch launch;
    TG_TRY(set_shape(context, step, &launch, error));
    int threads = (int)(launch.block[0] * launch.block[1] * launch.block[2]), blocks;
    TG_TRY(TG_CUDA(&gpu->driver, error, cuFuncGetAttribute, registers, TG_CU_FUNCTION_REGISTERS, function));
    TG_TRY(TG_CUDA(&gpu->driver, error, cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, function,
                   threads, launch.shared_bytes));
    int warps = (threads + WARP_SIZE - 1) / WARP_SIZE;
    *share = (double)(blocks * warps * WARP_SIZE) / gpu->sm_threads;
    return TG_OK;
}

TgStatus tg_gpu_launch_kernel(TgContext *context, const TgStep *step, bool allows_pdl, void *stream,
                              TgError *error)
{
    const TgGpu *gpu = (const TgGpu *)context->device;
    const TgKernel *kernel = tg_kernel(context->image, step->kernel);
    TG_TRY(set_parameters(context, step, error));
    TgCuLaunchAttribute attributes[2];
    TgCuLaunch launch = {.stream = stream, .attributes = attributes};
    TG_TRY(set_shape(context, step, &launch, error));
    if (kernel->cluster > 1)
        attributes[launch.attribute_count++] =
            (TgCuLaunchAttribute){TG_CU_LAUNCH_CLUSTER, {(unsigned)kernel->cluster, 1, 1}};
    if (kernel->uses_pdl && allows_pdl && gpu->major >= TG_HOPPER_MAJOR)
        attributes[launch.attribute_count++] = (TgCuLaunchAttribute){TG_CU_LAUNCH_PDL, {1}};
    TgStatus status =
        TG_CUDA(&gpu->driver, error, cuLaunchKernelEx, &launch, gpu->kernels[step->kernel].function,
                ((TgGpuLauncher *)context->launcher)->parameters, NULL);
    if (status != TG_OK && step->shape.count)
        say_shape(&launch, error);
    return status;
}
