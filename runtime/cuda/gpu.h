/* A GPU as a device, and the operations that its files share. */
#ifndef TG_RUNTIME_CUDA_GPU_H
#define TG_RUNTIME_CUDA_GPU_H

#include "runtime/context.h"
#include "runtime/cuda/driver.h"

#include <pthread.h>

enum { TG_HOPPER_MAJOR = 9 };

typedef struct {
    TgCuHandle module; /* NULL if the function is in the module of the kernel before it */
    TgCuHandle function;
} TgGpuKernel;

typedef struct {
    TgDevice base;
    TgCudaDriver driver;
    int handle;
    TgCuHandle context; /* the primary one, which the CUDA runtime and PyTorch use too */
    int major, minor, most_shared_bytes;
    TgGpuKernel *kernels; /* parallel to TgImage.kernels */
    TgGpuKernel gather;   /* loaded when it is first needed, under the lock */
    pthread_mutex_t gather_lock;
} TgGpu;

TgStatus tg_gpu_load_kernels(TgGpu *gpu, TgError *error);
void tg_gpu_unload_kernels(TgGpu *gpu);

TgStatus tg_gpu_gather(TgDevice *device, void *target, const TgTensor *source, void *stream, TgError *error);
TgStatus tg_gpu_launch(TgContext *context, int first, int count, void *stream, TgError *error);
void tg_gpu_free_launcher(TgContext *context);

#endif
