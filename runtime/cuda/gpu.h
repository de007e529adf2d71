/* A GPU as a device, and the operations that its files share. */
#ifndef TG_RUNTIME_CUDA_GPU_H
#define TG_RUNTIME_CUDA_GPU_H

#include "runtime/call/context.h"
#include "runtime/cuda/driver.h"

#include <pthread.h>

enum { TG_HOPPER_MAJOR = 9, TG_CACHED_GRAPHS = 64 };

/* The values of TG_GRAPHS. */
enum { TG_GRAPHS_NEVER, TG_GRAPHS_WHERE_POSSIBLE, TG_GRAPHS_REQUIRED };

typedef struct {
    TgCuHandle module; /* NULL if the function is in the module of the kernel before it */
    TgCuHandle function;
} TgGpuKernel;

typedef struct {
    TgDevice base;
    TgCudaDriver driver;
    int handle;
    TgCuHandle context; /* the primary one, which the CUDA runtime and PyTorch use too */
    int major, minor, most_shared_bytes, sm_threads;
    TgGpuKernel *kernels; /* parallel to TgImage.kernels */
    int gpu_count;
    int64_t graphs;
    TgGpuKernel gather, decide; /* the runtime's own; loaded when they are first needed, under the lock */
    pthread_mutex_t load_lock;
} TgGpu;

/* A range of steps that has run before, and its CUDA graph. The range is a whole call or the steps that one
 * step governs. The key holds everything that its launches depend on. */
typedef struct {
    uint64_t *key;
    TgCuHandle executable; /* NULL until the call has been captured */
    bool is_refused;       /* capturing it has failed */
    uint64_t origin;       /* with collectives, the agreement at which all ranks first met it */
    uint64_t last_use;     /* 0 while this entry of the cache is free */
} TgReplay;

/* The streams that a call's steps are launched on. The caller gives the first, and the others are created
 * when they are first needed. A stream that has joined a capture stays in it until the capture ends, so
 * captures that overlap need separate sets. */
typedef struct {
    TgCuHandle handles[TG_STREAMS];
    bool is_captured; /* decisions become conditional nodes, after tg_gpu_prepare_conditions */
} TgStreamSet;

/* A context's `launcher`. */
typedef struct {
    TgCuTensorMap *maps; /* parallel to the context's `words` */
    void **parameters;   /* parallel to the context's `words` */
    TgCuHandle capture_stream, collective_stream;
    TgStreamSet own, borrowed; /* `borrowed` serves while the caller captures */
    TgCuHandle *events;        /* for each step that is waited for; then one for forks and joins */
    uint64_t *keys;            /* the current call's key, then one for each replay */
    TgReplay replays[TG_CACHED_GRAPHS];
    uint64_t clock;
} TgGpuLauncher;

static inline const TgCudaDriver *tg_driver_of(const TgContext *context)
{
    return &((const TgGpu *)context->device)->driver;
}

/* Refuses an architecture that the GPU can't have. It needs no context, which takes long to make. */
TgStatus tg_gpu_check_arch(const TgGpu *gpu, TgError *error);

TgStatus tg_gpu_load_kernels(TgGpu *gpu, TgError *error);
TgStatus tg_gpu_load_own(TgGpu *gpu, TgGpuKernel *kernel, const char *ptx, const char *name, TgError *error);
void tg_gpu_unload_kernels(TgGpu *gpu);

TgStatus tg_gpu_launch_kernel(TgContext *context, const TgStep *step, bool allows_pdl, void *stream,
                              TgError *error);

/* Creates the stream if it is NULL. */
TgStatus tg_gpu_ensure_stream(const TgCudaDriver *driver, TgCuHandle *stream, TgError *error);

/* Destroys all streams but the first. */
void tg_gpu_free_streams(const TgCudaDriver *driver, TgStreamSet *streams);

TgStatus tg_gpu_enqueue(TgContext *context, int first, int count, TgStreamSet *streams, TgError *error);

/* Runs steps as tg_gpu_enqueue does, but from a CUDA graph where it can. The stream must not be capturing. */
TgStatus tg_gpu_replay(TgContext *context, int first, int count, void *stream, TgError *error);

TgStatus tg_gpu_prepare_conditions(TgGpu *gpu, TgError *error);
TgStatus tg_gpu_capture_condition(TgContext *context, int index, void *stream, TgError *error);

/* Waits for the stream, and fails as soon as a rank or NCCL does. */
TgStatus tg_nccl_wait(TgDevice *device, void *stream, TgError *error);

/* Waits, as tg_nccl_wait does, for the work that was enqueued before the second-last call of this function. A
 * launch blocks once the driver's queue is full, and would block for ever behind a collective whose peer is
 * lost. */
TgStatus tg_nccl_pace(TgDevice *device, void *stream, TgError *error);

/* Notes that a graph of the caller's holds collectives. */
void tg_nccl_lend(TgDevice *device);

/* Ends the collectives that a failed world will never complete, and that freeing memory would wait for. */
void tg_nccl_give_up(TgDevice *device);

/* These implement operations of TgDeviceOps. */
TgStatus tg_gpu_gather(TgDevice *device, void *target, const TgTensor *source, void *stream, TgError *error);
TgStatus tg_gpu_occupancy(TgContext *context, const TgStep *step, int *registers, double *share,
                          TgError *error);
TgStatus tg_gpu_launch(TgContext *context, int first, int count, void *stream, TgError *error);
void tg_gpu_free_launcher(TgContext *context);
TgStatus tg_nccl_connect(TgDevice *device, TgError *error);
void tg_nccl_disconnect(TgDevice *device);
TgStatus tg_nccl_communicate(TgDevice *device, const TgCollective *group, int count, void *stream,
                             TgError *error);

#endif
