/* Launches the steps of a call, one by one at first and from a CUDA graph once the same call comes again.
 * A call with control flow is a graph from the start, since only then does the host not wait for each
 * decision. No conditional node may hold NCCL's work, so with collectives inside, the host does decide, and
 * each body is a graph. So it is with a call that measures a dim, whose launches change with its data: only
 * the bodies without a measure are graphs, once they come again at the same sizes. */
#include "runtime/cuda/gpu.h"

#include "runtime/base/error.h"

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
    tg_gpu_free_streams(driver, &launcher->own);
    tg_gpu_free_streams(driver, &launcher->borrowed);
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
    size_t key_words = 3 + context->image->dims.count + context->state_count + context->most_tensors;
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

/* Writes the key of the current call's steps from `first` on, and returns its length in bytes. The key begins
 * with the entry, which decides that length. Its dims include those measured so far. */
static size_t make_key(const TgContext *context, int first, uint64_t *key)
{
    const TgImage *image = context->image;
    const TgEntry *entry = context->layout->entry;
    size_t length = 0;
    key[length++] = (uintptr_t)entry;
    key[length++] = (uint64_t)first;
    key[length++] = (uintptr_t)context->workspace.address;
    for (uint32_t i = 0; i < image->dims.count; i++)
        key[length++] = (uint64_t)context->layout->dims[i];
    for (uint32_t i = 0; i < tg_call_tensors(entry); i++)
        key[length++] = (uintptr_t)tg_context_address(context, tg_call_buffer(image, entry, i));
    for (uint32_t i = 0; i < context->state_count; i++)
        key[length++] = (uintptr_t)tg_context_address(context, context->states[i]);
    return length * sizeof *key;
}

/* The driver frees a graph that is still running when it has finished. */
static void forget_graph(const TgContext *context, TgReplay *replay)
{
    if (replay->executable)
        tg_driver_of(context)->cuGraphExecDestroy(replay->executable);
    replay->executable = NULL;
    replay->is_refused = false;
}

/* Finds the current call's replay in the cache. A new replay takes the place of the least recently used. */
static TgReplay *recall(TgContext *context, int first, bool *is_new)
{
    TgGpuLauncher *launcher = context->launcher;
    size_t bytes = make_key(context, first, launcher->keys);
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
    forget_graph(context, oldest);
    *oldest = (TgReplay){.key = memcpy(oldest->key, launcher->keys, bytes), .last_use = ++launcher->clock};
    *is_new = true;
    return oldest;
}

/* NCCL requires that all ranks capture together, and launch the graphs of one capture together. Their
 * addresses may change in different calls, so what is new to one rank is new to all. */
static TgStatus recall_together(const TgContext *context, TgReplay *replay, bool *is_new, TgError *error)
{
    TgWorld *world = context->device->world;
    bool is_common;
    TG_TRY(tg_world_compare(world, "looks for a CUDA graph", replay->origin, &is_common, error));
    *is_new |= !is_common;
    if (*is_new) {
        forget_graph(context, replay);
        replay->origin = world->agreements;
    }
    return TG_OK;
}

static TgStatus prepare_capture(const TgContext *context, TgSurvey survey, TgError *error)
{
    return survey.has_control ? tg_gpu_prepare_conditions((TgGpu *)context->device, error) : TG_OK;
}

static TgStreamSet *streams_from(TgStreamSet *streams, void *stream, bool is_captured)
{
    streams->handles[0] = stream;
    streams->is_captured = is_captured;
    return streams;
}

/* Captures on a stream of its own, because the caller's may be the default one, which can't capture. */
static TgStatus capture(TgContext *context, int first, int count, TgReplay *replay, TgError *error)
{
    const TgCudaDriver *driver = tg_driver_of(context);
    TgGpuLauncher *launcher = context->launcher;
    TG_TRY(tg_gpu_ensure_stream(driver, &launcher->capture_stream, error));
    TgCuHandle stream = launcher->capture_stream, graph = NULL, executable = NULL;
    TG_TRY(TG_CUDA(driver, error, cuStreamBeginCapture, stream, TG_CU_CAPTURE_RELAXED));
    TgStatus status =
        tg_gpu_enqueue(context, first, count, streams_from(&launcher->own, stream, true), error);
    TG_TRY(TG_CUDA(driver, status == TG_OK ? error : NULL, cuStreamEndCapture, stream, &graph));
    if (status == TG_OK)
        status = TG_CUDA(driver, error, cuGraphInstantiateWithFlags, &executable, graph, 0);
    if (graph)
        driver->cuGraphDestroy(graph);
    if (status == TG_OK)
        replay->executable = executable;
    return status;
}

/* An old driver, or another thread's cuCtxSynchronize, can spoil a capture. Launching directly then still
 * gives the result, and reports an error that lasts. */
static TgStatus find_graph(TgContext *context, int first, int count, TgSurvey survey, TgCuHandle *executable,
                           TgError *error)
{
    TgWorld *world = survey.has_collectives ? context->device->world : NULL;
    bool is_new, is_common = true;
    TgReplay *replay = recall(context, first, &is_new);
    if (world)
        TG_TRY(recall_together(context, replay, &is_new, error));
    bool is_urgent = survey.has_control && !context->layout->survey.has_measures;
    if (!replay->executable && !replay->is_refused && (!is_new || is_urgent)) {
        TgStatus status = prepare_capture(context, survey, error);
        if (status == TG_OK)
            status = capture(context, first, count, replay, error);
        if (((const TgGpu *)context->device)->graphs == TG_GRAPHS_REQUIRED)
            TG_TRY(status);
        if (world)
            TG_TRY(tg_world_compare(world, "has captured a CUDA graph", status == TG_OK, &is_common, error));
        if (!is_common)
            forget_graph(context, replay);
        replay->is_refused = !replay->executable;
    }
    *executable = replay->executable;
    return TG_OK;
}

TgStatus tg_gpu_replay(TgContext *context, int first, int count, void *stream, TgError *error)
{
    const TgLayout *layout = context->layout;
    TgSurvey survey = first ? tg_survey(context->image, layout->entry, first, count) : layout->survey;
    TgCuHandle executable = NULL;
    if (((const TgGpu *)context->device)->graphs != TG_GRAPHS_NEVER && count >= LEAST_STEPS_IN_A_GRAPH &&
        !survey.has_measures && !(survey.has_governed_collectives && context->device->world))
        TG_TRY(find_graph(context, first, count, survey, &executable, error));
    TgStreamSet *streams = streams_from(&((TgGpuLauncher *)context->launcher)->own, stream, false);
    return executable ? TG_CUDA(tg_driver_of(context), error, cuGraphLaunch, executable, stream)
                      : tg_gpu_enqueue(context, first, count, streams, error);
}

static TgStatus join_callers_capture(TgContext *context, int first, int count, void *stream, TgError *error)
{
    TgSurvey survey = context->layout->survey;
    if (survey.has_measures)
        return TG_FAIL(error, TG_ERROR_DEVICE,
                       "this call can't be in a CUDA graph: it waits for a size that depends on data");
    if (survey.has_governed_collectives && context->device->world)
        return TG_FAIL(error, TG_ERROR_DEVICE,
                       "a collective under cond or while_loop can't be in a CUDA graph");
    if (survey.has_collectives && context->device->world)
        tg_nccl_lend(context->device);
    TG_TRY(prepare_capture(context, survey, error));
    TgStreamSet *streams = streams_from(&((TgGpuLauncher *)context->launcher)->borrowed, stream, true);
    return tg_gpu_enqueue(context, first, count, streams, error);
}

TgStatus tg_gpu_launch(TgContext *context, int first, int count, void *stream, TgError *error)
{
    if (!context->launcher)
        TG_TRY(make_launcher(context, error));
    if (context->is_capturing)
        return join_callers_capture(context, first, count, stream, error);
    if (context->device->link)
        TG_TRY(tg_nccl_pace(context->device, stream, error));
    if (count == (int)context->layout->entry->steps.count)
        return tg_gpu_replay(context, first, count, stream, error);
    TgStreamSet *streams = streams_from(&((TgGpuLauncher *)context->launcher)->own, stream, false);
    return tg_gpu_enqueue(context, first, count, streams, error);
}
