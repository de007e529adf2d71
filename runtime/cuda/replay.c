/* Launches the steps of a call, one by one at first and from a CUDA graph once the same call comes again.
 * A call with control flow is a graph from the start, since only then does the host not wait for each
 * decision. */
#include "runtime/cuda/gpu.h"

#include "runtime/error.h"

#include <stdlib.h>
#include <string.h>

enum { LEAST_STEPS_IN_A_GRAPH = 2 };

void tg_gpu_free_launcher(TgContext *context)
{
    TgGpuLauncher *launcher = context->launcher;
    const TgCudaDriver *driver = tg_driver_of(context);
    for (int i = 0; i < TG_CACHED_GRAPHS; i++)
        if (launcher->replays[i].executable)
            driver->cuGraphExecDestroy(launcher->replays[i].executable);
    for (uint32_t i = 0; launcher->events && i <= context->most_steps; i++)
        if (launcher->events[i])
            driver->cuEventDestroy(launcher->events[i]);
    if (launcher->capture_stream)
        driver->cuStreamDestroy(launcher->capture_stream);
    if (launcher->collective_stream)
        driver->cuStreamDestroy(launcher->collective_stream);
    tg_gpu_free_lanes(driver, &launcher->own);
    tg_gpu_free_lanes(driver, &launcher->borrowed);
    free(launcher->maps);
    free(launcher->parameters);
    free(launcher->events);
    free(launcher->keys);
    free(launcher);
    context->launcher = NULL;
}

static TgStatus make_launcher(TgContext *context, TgError *error)
{
    TgGpuLauncher *launcher = context->launcher = calloc(1, sizeof *launcher);
    if (!launcher)
        return TG_NO_MEMORY(error);
    size_t key_words = 2 + context->image->dims.count + context->state_count + context->most_tensors;
    launcher->keys = calloc((TG_CACHED_GRAPHS + 1) * key_words, sizeof *launcher->keys);
    launcher->parameters = calloc(context->most_arguments, sizeof *launcher->parameters);
    launcher->events = calloc(context->most_steps + 1, sizeof *launcher->events);
    launcher->maps = aligned_alloc(_Alignof(TgCuTensorMap), context->most_arguments * sizeof *launcher->maps);
    if (!launcher->keys || !launcher->parameters || !launcher->events || !launcher->maps) {
        tg_gpu_free_launcher(context);
        return TG_NO_MEMORY(error);
    }
    for (size_t i = 0; i < TG_CACHED_GRAPHS; i++)
        launcher->replays[i].key = launcher->keys + (i + 1) * key_words;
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
    for (uint32_t i = 0; i < tg_call_tensors(entry); i++)
        key[length++] = (uintptr_t)tg_context_address(context, tg_call_buffer(image, entry, i));
    for (uint32_t i = 0; i < context->state_count; i++)
        key[length++] = (uintptr_t)tg_context_address(context, context->states[i]);
    return length * sizeof *key;
}

/* The replay of the current call. One that is new takes the place of the least recently used. */
static TgReplay *recall(TgContext *context, bool *is_new)
{
    TgGpuLauncher *launcher = context->launcher;
    size_t bytes = make_key(context, launcher->keys);
    TgReplay *oldest = &launcher->replays[0];
    *is_new = false;
    for (TgReplay *replay = launcher->replays; replay < launcher->replays + TG_CACHED_GRAPHS; replay++) {
        if (replay->last_use && memcmp(replay->key, launcher->keys, bytes) == 0) {
            replay->last_use = ++launcher->clock;
            return replay;
        }
        if (replay->last_use < oldest->last_use)
            oldest = replay;
    }
    /* The driver frees a graph that is still running when it has finished. */
    if (oldest->executable)
        tg_driver_of(context)->cuGraphExecDestroy(oldest->executable);
    *oldest = (TgReplay){.key = memcpy(oldest->key, launcher->keys, bytes), .last_use = ++launcher->clock};
    *is_new = true;
    return oldest;
}

/* NCCL's part of a graph has kinds of node that no conditional node may hold. */
static TgStatus check_capturable(TgContext *context, TgError *error)
{
    if (context->layout->has_governed_collectives && context->device->world)
        return TG_FAIL(error, TG_ERROR_DEVICE,
                       "a collective under cond or while_loop can't be in a CUDA graph");
    return context->layout->has_control ? tg_gpu_prepare_conditions((TgGpu *)context->device, error) : TG_OK;
}

static TgLanes *lanes_from(TgLanes *lanes, void *stream, bool is_captured)
{
    lanes->streams[0] = stream;
    lanes->is_captured = is_captured;
    return lanes;
}

/* Captures on a stream of its own, because the caller's may be the default one, which can't capture. */
static TgStatus capture(TgContext *context, TgReplay *replay, TgError *error)
{
    const TgCudaDriver *driver = tg_driver_of(context);
    TgGpuLauncher *launcher = context->launcher;
    TG_TRY(check_capturable(context, error));
    TG_TRY(tg_gpu_ensure_stream(driver, &launcher->capture_stream, error));
    TgCuHandle stream = launcher->capture_stream, graph = NULL, executable = NULL;
    TG_TRY(TG_CUDA(driver, error, cuStreamBeginCapture, stream, TG_CU_CAPTURE_RELAXED));
    TgStatus status = tg_gpu_enqueue(context, 0, (int)context->layout->entry->steps.count,
                                     lanes_from(&launcher->own, stream, true), error);
    TG_TRY(TG_CUDA(driver, status == TG_OK ? error : NULL, cuStreamEndCapture, stream, &graph));
    if (status == TG_OK)
        status = TG_CUDA(driver, error, cuGraphInstantiateWithFlags, &executable, graph, 0);
    if (graph)
        driver->cuGraphDestroy(graph);
    if (status == TG_OK)
        replay->executable = executable;
    return status;
}

TgStatus tg_gpu_launch(TgContext *context, int first, int count, void *stream, TgError *error)
{
    if (!context->launcher)
        TG_TRY(make_launcher(context, error));
    TgGpuLauncher *launcher = context->launcher;
    if (context->is_capturing) {
        TG_TRY(check_capturable(context, error));
        return tg_gpu_enqueue(context, first, count, lanes_from(&launcher->borrowed, stream, true), error);
    }
    int64_t graphs = ((const TgGpu *)context->device)->graphs;
    if (graphs == TG_GRAPHS_NEVER || count < LEAST_STEPS_IN_A_GRAPH ||
        count != (int)context->layout->entry->steps.count)
        return tg_gpu_enqueue(context, first, count, lanes_from(&launcher->own, stream, false), error);
    bool is_new;
    TgReplay *replay = recall(context, &is_new);
    /* An old driver, or another thread's cuCtxSynchronize, can spoil a capture. Launching directly then still
     * gives the result, and reports an error that lasts. */
    if (!replay->executable && !replay->is_refused && (!is_new || context->layout->has_control)) {
        TgStatus status = capture(context, replay, error);
        if (graphs == TG_GRAPHS_REQUIRED)
            TG_TRY(status);
        replay->is_refused = status != TG_OK;
    }
    if (!replay->executable)
        return tg_gpu_enqueue(context, first, count, lanes_from(&launcher->own, stream, false), error);
    return TG_CUDA(tg_driver_of(context), error, cuGraphLaunch, replay->executable, stream);
}
