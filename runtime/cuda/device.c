/* Opens a GPU through the driver API, and gives the runtime its memory, copies and events. */
#include "runtime/cuda/gpu.h"

#include "runtime/base/error.h"
#include "runtime/base/host.h"

#include <stdlib.h>

static const TgCudaDriver *driver_of(const TgDevice *device)
{
    return &((const TgGpu *)device)->driver;
}

/* The relaxed capture mode lets a first call allocate its workspace while the caller captures a graph. */
static TgStatus enter(TgDevice *device, int *saved, TgError *error)
{
    const TgCudaDriver *driver = driver_of(device);
    TG_TRY(TG_CUDA(driver, error, cuCtxPushCurrent, ((TgGpu *)device)->context));
    *saved = TG_CU_CAPTURE_RELAXED;
    TgStatus status = TG_CUDA(driver, error, cuThreadExchangeStreamCaptureMode, saved);
    TgCuHandle popped;
    if (status != TG_OK)
        driver->cuCtxPopCurrent(&popped);
    return status;
}

static void leave(TgDevice *device, int saved)
{
    TgCuHandle popped;
    driver_of(device)->cuThreadExchangeStreamCaptureMode(&saved);
    driver_of(device)->cuCtxPopCurrent(&popped);
}

/* Returns the tensor core FLOPs of one SM in a clock, for the GPUs whose figure is known here: the A100 and
 * the H100. */
static double tensor_flops_per_clock(const TgGpu *gpu)
{
    enum { AMPERE_MAJOR = 8, AMPERE_FLOPS = 2048, HOPPER_FLOPS = 4096 };
    if (gpu->major == TG_HOPPER_MAJOR)
        return HOPPER_FLOPS;
    return gpu->major == AMPERE_MAJOR && gpu->minor == 0 ? AMPERE_FLOPS : 0;
}

static TgStatus read_properties(TgGpu *gpu, TgError *error)
{
    const TgCudaDriver *driver = &gpu->driver;
    int sm_count, core_kilohertz, kilohertz, bus_bits;
    const struct {
        int attribute;
        int *value;
    } wanted[] = {
        {TG_CU_DEVICE_KILOHERTZ, &core_kilohertz},
        {TG_CU_DEVICE_SM_COUNT, &sm_count},
        {TG_CU_DEVICE_MEMORY_KILOHERTZ, &kilohertz},
        {TG_CU_DEVICE_MEMORY_BUS_BITS, &bus_bits},
        {TG_CU_DEVICE_SM_THREADS, &gpu->sm_threads},
        {TG_CU_DEVICE_MAJOR, &gpu->major},
        {TG_CU_DEVICE_MINOR, &gpu->minor},
        {TG_CU_DEVICE_MOST_SHARED_BYTES, &gpu->most_shared_bytes},
    };
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        TG_TRY(
            TG_CUDA(driver, error, cuDeviceGetAttribute, wanted[i].value, wanted[i].attribute, gpu->handle));
    gpu->base.sm_count = sm_count;
    gpu->base.peak_flops = tensor_flops_per_clock(gpu) * sm_count * (1e3 * core_kilohertz);
    /* Memory moves data on both edges of its clock. */
    gpu->base.peak_bytes_per_second = 2 * (1e3 * kilohertz) * (bus_bits / 8.0);
    return TG_CUDA(driver, error, cuDeviceGetName, gpu->base.name, (int)sizeof gpu->base.name, gpu->handle);
}

static TgStatus start(TgGpu *gpu, TgPlace place, TgError *error)
{
    const TgCudaDriver *driver = &gpu->driver;
    TG_TRY(tg_cuda_driver_open(&gpu->driver, error));
    TG_TRY(tg_host_setting("TG_GRAPHS", TG_GRAPHS_NEVER, TG_GRAPHS_REQUIRED, &gpu->graphs, error));
    TG_TRY(TG_CUDA(driver, error, cuDeviceGetCount, &gpu->gpu_count));
    int number = gpu->base.gpu = place.wraps && gpu->gpu_count ? place.number % gpu->gpu_count : place.number;
    if (number < 0 || number >= gpu->gpu_count)
        return TG_FAIL(error, TG_ERROR_DEVICE, "there is no GPU %d: the driver finds %d, numbered from 0",
                       number, gpu->gpu_count);
    TG_TRY(TG_CUDA(driver, error, cuDeviceGet, &gpu->handle, number));
    TG_TRY(read_properties(gpu, error));
    TG_TRY(tg_gpu_check_arch(gpu, error));
    TgCuHandle context;
    TG_TRY(TG_CUDA(driver, error, cuDevicePrimaryCtxRetain, &context, gpu->handle));
    gpu->context = context;
    int saved;
    TG_TRY(enter(&gpu->base, &saved, error));
    TgStatus status = tg_gpu_load_kernels(gpu, error);
    TgCuHandle stream;
    if (status == TG_OK && (status = TG_CUDA(driver, error, cuStreamCreate, &stream, 0)) == TG_OK)
        gpu->base.stream = stream;
    leave(&gpu->base, saved);
    return status;
}

static void close_gpu(TgDevice *device)
{
    TgGpu *gpu = (TgGpu *)device;
    int saved;
    if (gpu->kernels && enter(device, &saved, NULL) == TG_OK) {
        if (device->stream)
            gpu->driver.cuStreamDestroy(device->stream);
        tg_gpu_unload_kernels(gpu);
        leave(device, saved);
    }
    if (gpu->context)
        gpu->driver.cuDevicePrimaryCtxRelease(gpu->handle);
    tg_cuda_driver_close(&gpu->driver);
    pthread_mutex_destroy(&gpu->load_lock);
    free(gpu->kernels);
    free(gpu);
}

static TgStatus open_gpu(const TgProgram *program, TgPlace place, TgDevice **device, TgError *error)
{
    TgGpu *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return TG_NO_MEMORY(error);
    *gpu = (TgGpu){.base = {.ops = program->device, .program = program},
                   .graphs = TG_GRAPHS_WHERE_POSSIBLE,
                   .load_lock = PTHREAD_MUTEX_INITIALIZER};
    TgStatus status = start(gpu, place, error);
    if (status == TG_OK)
        *device = &gpu->base;
    else
        close_gpu(&gpu->base);
    return status;
}

/* With unified addressing, which every 64-bit Linux driver has, mapped host memory has one address. */
static TgStatus allocate(TgDevice *device, TgMemory memory, size_t bytes, void **address, TgError *error)
{
    const TgCudaDriver *driver = driver_of(device);
    size_t size = bytes ? bytes : 1;
    if (memory == TG_MEMORY_COHERENT)
        return TG_CUDA(driver, error, cuMemHostAlloc, address, size, TG_CU_HOST_PORTABLE | TG_CU_HOST_MAPPED);
    TgStatus status = TG_CUDA(driver, error, cuMemAlloc, address, size);
    if (status == TG_ERROR_MEMORY)
        tg_say(error, "out of GPU memory: cannot allocate %zu bytes on %s", bytes, device->name);
    return status;
}

static void release(TgDevice *device, TgMemory memory, void *address)
{
    if (device->link && device->world->has_failed)
        tg_nccl_give_up(device);
    if (memory == TG_MEMORY_COHERENT)
        driver_of(device)->cuMemFreeHost(address);
    else
        driver_of(device)->cuMemFree(address);
}

static TgStatus wait_for(TgDevice *device, void *stream, TgError *error)
{
    if (device->link)
        return tg_nccl_wait(device, stream, error);
    return TG_CUDA(driver_of(device), error, cuStreamSynchronize, stream);
}

static TgStatus is_capturing(TgDevice *device, void *stream, bool *capturing, TgError *error)
{
    int status;
    TG_TRY(TG_CUDA(driver_of(device), error, cuStreamIsCapturing, stream, &status));
    *capturing = status != 0;
    return TG_OK;
}

static TgStatus copy(TgDevice *device, TgDirection direction, void *target, const void *source, size_t bytes,
                     void *stream, TgError *error)
{
    const TgCudaDriver *driver = driver_of(device);
    if (bytes == 0)
        return TG_OK;
    if (direction == TG_DEVICE_TO_DEVICE)
        return TG_CUDA(driver, error, cuMemcpyDtoDAsync, target, source, bytes, stream);
    bool capturing;
    TG_TRY(is_capturing(device, stream, &capturing, error));
    if (capturing)
        return TG_FAIL(error, TG_ERROR_DEVICE,
                       "a tensor on the host can't be used while the stream is capturing");
    /* The driver may wait for the stream itself, and would never give up on a lost rank. */
    if (device->link)
        TG_TRY(wait_for(device, stream, error));
    TG_TRY(direction == TG_HOST_TO_DEVICE
               ? TG_CUDA(driver, error, cuMemcpyHtoDAsync, target, source, bytes, stream)
               : TG_CUDA(driver, error, cuMemcpyDtoHAsync, target, source, bytes, stream));
    return wait_for(device, stream, error);
}

static TgStatus zero(TgDevice *device, void *target, size_t bytes, void *stream, TgError *error)
{
    return bytes ? TG_CUDA(driver_of(device), error, cuMemsetD8Async, target, 0, bytes, stream) : TG_OK;
}

static TgStatus record_mark(TgDevice *device, TgMark *mark, void *stream, TgError *error)
{
    if (!mark->event) {
        TgCuHandle event;
        TG_TRY(TG_CUDA(driver_of(device), error, cuEventCreate, &event, 0));
        mark->event = event;
    }
    return TG_CUDA(driver_of(device), error, cuEventRecord, mark->event, stream);
}

static TgStatus elapsed(TgDevice *device, const TgMark *from, const TgMark *to, double *seconds,
                        TgError *error)
{
    float milliseconds;
    TG_TRY(TG_CUDA(driver_of(device), error, cuEventElapsedTime, &milliseconds, from->event, to->event));
    *seconds = 1e-3 * milliseconds;
    return TG_OK;
}

static void free_mark(TgDevice *device, TgMark *mark)
{
    if (mark->event)
        driver_of(device)->cuEventDestroy(mark->event);
}

const TgDeviceOps tg_cuda_device = {
    .version = TG_RUNTIME_VERSION,
    .open = open_gpu,
    .close = close_gpu,
    .enter = enter,
    .leave = leave,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .zero = zero,
    .gather = tg_gpu_gather,
    .launch = tg_gpu_launch,
    .free_launcher = tg_gpu_free_launcher,
    .occupancy = tg_gpu_occupancy,
    .connect = tg_nccl_connect,
    .disconnect = tg_nccl_disconnect,
    .communicate = tg_nccl_communicate,
    .wait = wait_for,
    .is_capturing = is_capturing,
    .mark = record_mark,
    .elapsed = elapsed,
    .free_mark = free_mark,
};
