/* What the runtime asks of a device: the CPU, a GPU, a simulated one, or a device of OpenCL. */
#ifndef TG_RUNTIME_DEVICE_H
#define TG_RUNTIME_DEVICE_H

#include "runtime/base/tensor.h"
#include "runtime/ranks/world.h"

/* Every allocation, and every temporary in a workspace, starts at a multiple of this. */
enum { TG_ALLOCATION_ALIGNMENT = 256 };

enum { TG_DEVICE_NAME_BYTES = 128 };

/* Each kind of device's own structure begins with this. A device serves one model, from any thread. */
typedef struct {
    const TgDeviceOps *ops;
    const TgProgram *program;
    int gpu; /* its number, or TG_NONE when the device's memory is the host's */
    int64_t sm_count;
    double peak_bytes_per_second; /* 0 if unknown */
    double peak_flops;            /* of dense 16-bit matmul; 0 if unknown */
    char name[TG_DEVICE_NAME_BYTES];
    /* This stream takes work that belongs to no call, such as loading, and waits for earlier work on the
     * default stream. The default stream itself must not be used, since that would end the capture of any
     * stream that synchronizes with it. */
    void *stream;
    int rank;
    TgWorld *world; /* NULL if the program has one rank */
    void *link;     /* the NCCL or MPI state of the device's collectives */
} TgDevice;

/* Says which device to open. A number that `wraps` is a local rank, and is taken modulo the number of
 * devices. */
typedef struct {
    int number;
    bool wraps;
} TgPlace;

/* The operands of a step that is a collective. `count` is of the source's elements. */
typedef struct {
    TgStepKind kind;
    TgCombiner combiner;
    int root;
    TgElement element;
    const void *source;
    void *target;
    int64_t count;
} TgCollective;

/* Whether the source has a part for each rank. */
static inline bool tg_collective_scatters(const TgCollective *collective)
{
    return collective->kind == TG_STEP_REDUCE_SCATTER || collective->kind == TG_STEP_ALL_TO_ALL;
}

typedef enum {
    TG_MEMORY_DEVICE,
    TG_MEMORY_COHERENT /* the host reads there what kernels wrote, once it has waited for them */
} TgMemory;

typedef enum { TG_HOST_TO_DEVICE, TG_DEVICE_TO_HOST, TG_DEVICE_TO_DEVICE } TgDirection;

/* A moment in a stream's work. It starts as zeros. */
typedef struct {
    void *event;
    double seconds;
} TgMark;

/* Every operation but `open` and `close` is called between `enter` and `leave`. Those with a stream take
 * effect in its order, and are done with host memory when they return. */
struct TgDeviceOps {
    int version; /* TG_RUNTIME_VERSION, the release's number, so that mixed libraries refuse each other */
    TgStatus (*open)(const TgProgram *program, TgPlace place, TgDevice **device, TgError *error);
    void (*close)(TgDevice *device);

    /* Makes the device the calling thread's. `saved` carries what `leave` restores. */
    TgStatus (*enter)(TgDevice *device, int *saved, TgError *error);
    void (*leave)(TgDevice *device, int saved);

    /* The address is never NULL, even for no bytes. */
    TgStatus (*allocate)(TgDevice *device, TgMemory memory, size_t bytes, void **address, TgError *error);
    void (*release)(TgDevice *device, TgMemory memory, void *address);
    TgStatus (*copy)(TgDevice *device, TgDirection direction, void *target, const void *source, size_t bytes,
                     void *stream, TgError *error);
    TgStatus (*zero)(TgDevice *device, void *target, size_t bytes, void *stream, TgError *error);
    /* Makes a contiguous copy of a tensor that is `on_gpu`. Only a GPU has this. */
    TgStatus (*gather)(TgDevice *device, void *target, const TgTensor *source, void *stream, TgError *error);

    /* Runs steps of the call that the context has bound. It may keep a cache in the context's `launcher`. */
    TgStatus (*launch)(TgContext *context, int first, int count, void *stream, TgError *error);
    void (*free_launcher)(TgContext *context);
    /* Optional. Gives a launch's registers for each thread, and the share of an SM's threads that it can keep
     * there. */
    TgStatus (*occupancy)(TgContext *context, const TgStep *step, int *registers, double *share,
                          TgError *error);

    /* These are called only for a device with a `world`. Every attempt to connect, even a failed one, is
     * followed by `disconnect`. */
    TgStatus (*connect)(TgDevice *device, TgError *error);
    void (*disconnect)(TgDevice *device);
    TgStatus (*communicate)(TgDevice *device, const TgCollective *group, int count, void *stream,
                            TgError *error);

    TgStatus (*wait)(TgDevice *device, void *stream, TgError *error);
    TgStatus (*is_capturing)(TgDevice *device, void *stream, bool *capturing, TgError *error);

    TgStatus (*mark)(TgDevice *device, TgMark *mark, void *stream, TgError *error);
    TgStatus (*elapsed)(TgDevice *device, const TgMark *from, const TgMark *to, double *seconds,
                        TgError *error);
    void (*free_mark)(TgDevice *device, TgMark *mark);
};

/* Names the memory of the program's device of that number, as a DLTensor does. */
DLDevice tg_own_memory(const TgProgram *program, int gpu);

/* Whether callers have no way to memory of the device, and so keep all their tensors on the host. */
static inline bool tg_device_is_private(const TgDevice *device)
{
    return device->gpu != TG_NONE && tg_device_type(device->program) == kDLCPU;
}

/* Whether kernels can use the tensor where it lies. */
bool tg_device_can_use(const TgDevice *device, const TgTensor *tensor);

/* Fills the device's memory at `target` with the elements of `source`, as contiguous elements of type `to`.
 * A message about the tensor lacks a subject. */
TgStatus tg_transfer(TgDevice *device, void *target, TgElement to, const TgTensor *source, void *stream,
                     TgError *error);

/* Copies the device's memory at `source` into a contiguous tensor, wherever that is. */
TgStatus tg_transfer_back(TgDevice *device, const TgTensor *target, const void *source, void *stream,
                          TgError *error);

#endif
