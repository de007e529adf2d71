/* Launches the steps of a call, one by one at first and from a CUDA graph once the same call comes again. */
#include "runtime/cuda/gpu.h"

#include "runtime/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CACHED_GRAPHS = 64, LEAST_STEPS_IN_A_GRAPH = 2 };

/* A call that has been seen. Its key has all that the launches depend on: the entry, dims and addresses. */
typedef struct {
    uint64_t *key;
    TgCuHandle executable; /* NULL until the call comes a second time */
    uint64_t last_use;     /* 0 while the place is free */
} Replay;

typedef struct {
    TgCuTensorMap *maps; /* parallel to the context's `words` */
    void **parameters;   /* likewise */
    TgCuHandle capture_stream;
    uint64_t *keys; /* that of the current call, then one for each replay */
    size_t key_words;
    Replay replays[CACHED_GRAPHS];
    uint64_t clock;
} Launcher;

static const TgCudaDriver *driver_of(const TgContext *context)
{
    return &((const TgGpu *)context->device)->driver;
}

void tg_gpu_free_launcher(TgContext *context)
{
    Launcher *launcher = context->launcher;
    for (int i = 0; i < CACHED_GRAPHS; i++)
        if (launcher->replays[i].executable)
            driver_of(context)->cuGraphExecDestroy(launcher->replays[i].executable);
    if (launcher->capture_stream)
        driver_of(context)->cuStreamDestroy(launcher->capture_stream);
    free(launcher->maps);
    free((void *)launcher->parameters);
    free(launcher->keys);
    free(launcher);
    context->launcher = NULL;
}

static TgStatus make_launcher(TgContext *context, TgError *error)
{
    const TgImage *image = context->image;
    Launcher *launcher = context->launcher = calloc(1, sizeof *launcher);
    if (!launcher)
        return TG_NO_MEMORY(error);
    launcher->key_words = 2 + image->dims.count + context->state_count;
    for (uint32_t i = 0; i < image->buffers.count; i++)
        launcher->key_words +=
            tg_buffer(image, i)->kind == TG_BUFFER_INPUT || tg_buffer(image, i)->kind == TG_BUFFER_OUTPUT;
    launcher->keys = calloc((CACHED_GRAPHS + 1) * launcher->key_words, sizeof *launcher->keys);
    launcher->parameters = (void **)calloc(context->most_arguments, sizeof *launcher->parameters);
    launcher->maps = aligned_alloc(_Alignof(TgCuTensorMap), context->most_arguments * sizeof *launcher->maps);
    if (!launcher->keys || !launcher->parameters || !launcher->maps) {
        tg_gpu_free_launcher(context);
        return TG_NO_MEMORY(error);
    }
    for (size_t i = 0; i < CACHED_GRAPHS; i++)
        launcher->replays[i].key = launcher->keys + (i + 1) * launcher->key_words;
    return TG_OK;
}

/* Plain copies care only for an element's width. A map of no elements can't be encoded, nor used. */
static TgStatus encode_map(const TgContext *context, const TgTensorMap *map, TgCuTensorMap *encoded,
                           TgError *error)
{
    static const int types[] = {
        [1] = TG_CU_MAP_U8, [2] = TG_CU_MAP_U16, [4] = TG_CU_MAP_U32, [8] = TG_CU_MAP_U64};
    static const int swizzles[] = {[0] = TG_CU_SWIZZLE_NONE,
                                   [32 / 32] = TG_CU_SWIZZLE_32,
                                   [64 / 32] = TG_CU_SWIZZLE_64,
                                   [128 / 32] = TG_CU_SWIZZLE_128};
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
    return TG_CUDA(driver_of(context), error, cuTensorMapEncodeTiled, encoded,
                   types[tg_element(map->dtype)->bytes], (uint32_t)map->rank, address, sizes, strides, box,
                   steps, TG_CU_INTERLEAVE_NONE, swizzles[map->swizzle_bytes / 32], TG_CU_L2_PROMOTION_128,
                   TG_CU_FILL_ZERO);
}

static TgStatus set_parameters(TgContext *context, const TgStep *step, TgError *error)
{
    const TgImage *image = context->image;
    Launcher *launcher = context->launcher;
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
                   ((Launcher *)context->launcher)->parameters, NULL);
}

/* A kernel that starts early reads derived weights before it waits, so none may while those are written. */
static TgStatus launch_steps(TgContext *context, int first, int count, void *stream, TgError *error)
{
    const TgImage *image = context->image;
    const TgEntry *entry = context->layout->entry;
    bool may_start_early = false;
    for (int i = first; i < first + count; i++) {
        const TgStep *step = tg_step(image, entry, i);
        if (tg_context_size(context, step->blocks) == 0)
            continue;
        TgStatus status = launch_step(context, step, may_start_early, stream, error);
        if (status != TG_OK) {
            tg_say_more(error, "\nat the launch of kernel %s (%s)", tg_step_name(image, step),
                        tg_string(image, step->sources));
            return status;
        }
        may_start_early = entry != &image->load;
    }
    return TG_OK;
}

/* Writes the key of the current call, and returns its length in bytes. The entry, first, decides that. */
static size_t make_key(const TgContext *context, uint64_t *key)
{
    const TgImage *image = context->image;
    const TgEntry *entry = context->layout->entry;
    size_t length = 0;
    key[length++] = (uintptr_t)entry;
    key[length++] = (uintptr_t)context->workspace->address;
    for (uint32_t i = 0; i < entry->dims.count; i++)
        key[length++] = (uint64_t)tg_context_dim(context, tg_index_at(image, entry->dims, i));
    for (uint32_t i = 0; i < entry->inputs.count; i++)
        key[length++] = (uintptr_t)tg_context_address(context, tg_index_at(image, entry->inputs, i));
    for (uint32_t i = 0; i < entry->outputs.count; i++)
        key[length++] = (uintptr_t)tg_context_address(context, tg_index_at(image, entry->outputs, i));
    for (uint32_t i = 0; i < context->state_count; i++)
        key[length++] = (uintptr_t)tg_context_address(context, context->states[i]);
    return length * sizeof *key;
}

/* The replay of the current call if that has been seen. Else notes the call, and returns NULL. */
static Replay *recall(TgContext *context)
{
    Launcher *launcher = context->launcher;
    size_t bytes = make_key(context, launcher->keys);
    Replay *oldest = &launcher->replays[0];
    for (Replay *replay = launcher->replays; replay < launcher->replays + CACHED_GRAPHS; replay++) {
        if (replay->last_use && memcmp(replay->key, launcher->keys, bytes) == 0) {
            replay->last_use = ++launcher->clock;
            return replay;
        }
        if (replay->last_use < oldest->last_use)
            oldest = replay;
    }
    /* The driver frees a graph that is still running when it has finished. */
    if (oldest->executable)
        driver_of(context)->cuGraphExecDestroy(oldest->executable);
    oldest->executable = NULL;
    oldest->last_use = ++launcher->clock;
    memcpy(oldest->key, launcher->keys, bytes);
    return NULL;
}

/* Captures on a stream of its own, because the caller's may be the default one, which can't capture. */
static TgStatus capture(TgContext *context, Replay *replay, TgError *error)
{
    const TgCudaDriver *driver = driver_of(context);
    Launcher *launcher = context->launcher;
    TgCuHandle stream = launcher->capture_stream, graph = NULL, executable = NULL;
    if (!stream)
        TG_TRY(TG_CUDA(driver, error, cuStreamCreate, &stream, TG_CU_STREAM_NON_BLOCKING));
    launcher->capture_stream = stream;
    TG_TRY(TG_CUDA(driver, error, cuStreamBeginCapture, stream, TG_CU_CAPTURE_RELAXED));
    TgStatus status = launch_steps(context, 0, (int)context->layout->entry->steps.count, stream, error);
    TG_TRY(TG_CUDA(driver, status == TG_OK ? error : NULL, cuStreamEndCapture, stream, &graph));
    if (status == TG_OK)
        status = TG_CUDA(driver, error, cuGraphInstantiateWithFlags, &executable, graph, 0);
    driver->cuGraphDestroy(graph);
    if (status == TG_OK)
        replay->executable = executable;
    return status;
}

TgStatus tg_gpu_launch(TgContext *context, int first, int count, void *stream, TgError *error)
{
    if (!context->launcher)
        TG_TRY(make_launcher(context, error));
    if (count < LEAST_STEPS_IN_A_GRAPH || count != (int)context->layout->entry->steps.count)
        return launch_steps(context, first, count, stream, error);
    bool is_capturing;
    TG_TRY(context->device->ops->is_capturing(context->device, stream, &is_capturing, error));
    Replay *replay = is_capturing ? NULL : recall(context);
    /* Another thread's cuCtxSynchronize can spoil a capture. Launching directly then still gives the result,
     * and reports an error that lasts. */
    if (!replay || (!replay->executable && capture(context, replay, NULL) != TG_OK))
        return launch_steps(context, first, count, stream, error);
    return TG_CUDA(driver_of(context), error, cuGraphLaunch, replay->executable, stream);
}
