/* Enqueues the steps of a call: kernels on the caller's stream, and collectives on another, tied to it by
 * events. */
#include "runtime/cuda/gpu.h"

#include "runtime/error.h"
#include "runtime/ranks/collective.h"

#include <inttypes.h>
#include <string.h>

/* Steps that one step governs, or that none does. */
typedef struct {
    TgContext *context;
    void *stream;
    bool is_captured;
    bool follows_kernel;
    int started, joined; /* the last collective that has been started, and that the stream has waited for */
} Run;

/* Plain copies care only for an element's width. A map of no elements can't be encoded, nor used. */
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
                   types[tg_element(map->dtype)->bytes], (uint32_t)map->rank, address, sizes, strides, box,
                   steps, TG_CU_INTERLEAVE_NONE, swizzles[map->swizzle_bytes], TG_CU_L2_PROMOTION_128,
                   TG_CU_FILL_ZERO);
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

static TgStatus launch_step(TgContext *context, const TgStep *step, bool may_start_early, void *stream,
                            TgError *error)
{
    const TgGpu *gpu = (const TgGpu *)context->device;
    const TgKernel *kernel = tg_kernel(context->image, step->kernel);
    int64_t blocks = tg_context_size(context, step->blocks);
    if (blocks > INT32_MAX)
        return TG_FAIL(error, TG_ERROR_DEVICE, "%" PRId64 " blocks are more than a grid can have", blocks);
    TG_TRY(set_parameters(context, step, error));
    TgCuLaunchAttribute attributes[2];
    TgCuLaunch launch = {.grid = {(unsigned)blocks, 1, 1},
                         .block = {(unsigned)kernel->threads, 1, 1},
                         .shared_bytes = (unsigned)kernel->shared_bytes,
                         .stream = stream,
                         .attributes = attributes};
    if (kernel->cluster > 1)
        attributes[launch.attribute_count++] =
            (TgCuLaunchAttribute){TG_CU_LAUNCH_CLUSTER, {(unsigned)kernel->cluster, 1, 1}};
    if (kernel->starts_early && may_start_early && gpu->major >= TG_HOPPER_MAJOR)
        attributes[launch.attribute_count++] = (TgCuLaunchAttribute){TG_CU_LAUNCH_STARTS_EARLY, {1}};
    return TG_CUDA(&gpu->driver, error, cuLaunchKernelEx, &launch, gpu->kernels[step->kernel].function,
                   ((TgGpuLauncher *)context->launcher)->parameters, NULL);
}

/* A kernel that starts early reads derived weights before it waits, so none may while those are written. */
static TgStatus launch_kernel(Run *run, const TgStep *step, TgError *error)
{
    const TgImage *image = run->context->image;
    if (tg_context_size(run->context, step->blocks) == 0)
        return TG_OK;
    bool may_start_early = run->follows_kernel && run->context->layout->entry != &image->load;
    TgStatus status = launch_step(run->context, step, may_start_early, run->stream, error);
    if (status != TG_OK)
        tg_say_more(error, "\nat the launch of kernel %s (%s)", tg_step_name(image, step),
                    tg_string(image, step->sources));
    run->follows_kernel = true;
    return status;
}

TgStatus tg_gpu_ensure_stream(const TgCudaDriver *driver, TgCuHandle *stream, TgError *error)
{
    TgCuHandle made = *stream;
    if (!made)
        TG_TRY(TG_CUDA(driver, error, cuStreamCreate, &made, TG_CU_STREAM_NON_BLOCKING));
    *stream = made;
    return TG_OK;
}

static TgStatus record(const TgCudaDriver *driver, TgCuHandle *event, void *stream, TgError *error)
{
    TgCuHandle made = *event;
    if (!made)
        TG_TRY(TG_CUDA(driver, error, cuEventCreate, &made, TG_CU_EVENT_UNTIMED));
    *event = made;
    return TG_CUDA(driver, error, cuEventRecord, made, stream);
}

/* The last step of the group of collectives that has step `index`, among those before `end`. */
static int end_of_group(const TgContext *context, int index, int end)
{
    while (index + 1 < end &&
           tg_step_communicates(tg_step(context->image, context->layout->entry, index + 1)))
        index++;
    return index;
}

static TgStatus start_group(Run *run, int first, int last, TgError *error)
{
    const TgCudaDriver *driver = tg_driver_of(run->context);
    TgGpuLauncher *launcher = run->context->launcher;
    TgCuHandle *fork = &launcher->events[run->context->most_steps];
    TG_TRY(tg_gpu_ensure_stream(driver, &launcher->collective_stream, error));
    TG_TRY(record(driver, fork, run->stream, error));
    TG_TRY(TG_CUDA(driver, error, cuStreamWaitEvent, launcher->collective_stream, *fork, 0));
    TG_TRY(tg_context_communicate(run->context, first, last - first + 1, launcher->collective_stream, error));
    run->started = last;
    return record(driver, &launcher->events[last], launcher->collective_stream, error);
}

static TgStatus join_group(Run *run, int last, TgError *error)
{
    if (last <= run->joined)
        return TG_OK;
    run->joined = last;
    const TgGpuLauncher *launcher = run->context->launcher;
    return TG_CUDA(tg_driver_of(run->context), error, cuStreamWaitEvent, run->stream, launcher->events[last],
                   0);
}

static TgStatus govern(const Run *run, int index, TgError *error)
{
    TgContext *context = run->context;
    if (run->is_captured)
        return tg_gpu_capture_condition(context, index, run->stream, error);
    const TgStep *step = tg_step(context->image, context->layout->entry, index);
    for (bool is_first_round = true, runs;; is_first_round = false) {
        TG_TRY(tg_context_decide(context, step, is_first_round, run->stream, &runs, error));
        if (!runs)
            return TG_OK;
        TG_TRY(tg_gpu_enqueue(context, index + 1, step->length, run->stream, false, error));
    }
}

TgStatus tg_gpu_enqueue(TgContext *context, int first, int count, void *stream, bool is_captured,
                        TgError *error)
{
    Run run = {.context = context,
               .stream = stream,
               .is_captured = is_captured,
               .started = TG_NONE,
               .joined = TG_NONE};
    for (int i = first, end = first + count; i < end; i++) {
        const TgStep *step = tg_step(context->image, context->layout->entry, i);
        run.follows_kernel &= step->kind == TG_STEP_LAUNCH;
        if (step->kind == TG_STEP_LAUNCH) {
            TG_TRY(launch_kernel(&run, step, error));
        } else if (step->kind == TG_STEP_WAIT) {
            TG_TRY(join_group(&run, end_of_group(context, i - step->length, end), error));
        } else if (tg_step_governs(step)) {
            TG_TRY(govern(&run, i, error));
            i += step->length;
        } else {
            TG_TRY(start_group(&run, i, end_of_group(context, i, end), error));
            i = run.started;
        }
    }
    return join_group(&run, run.started, error);
}
