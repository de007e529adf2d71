/* Loads an image's kernels onto a GPU: from their cubins if those fit it, else from their PTX. */
#include "runtime/cuda/gpu.h"

#include "runtime/base/error.h"

#include <stdlib.h>

enum { PORTABLE_CLUSTER = 8, OLDEST_MAJOR = 8 };

static bool is_refusal(int result)
{
    return result == TG_CU_NO_BINARY_FOR_GPU || result == TG_CU_INVALID_IMAGE ||
           result == TG_CU_INVALID_SOURCE || result == TG_CU_INVALID_PTX;
}

/* Returns the compute capability that the image was built for, such as 86 for sm_86. */
static long built_capability(const TgGpu *gpu)
{
    const TgImage *image = gpu->base.program->image;
    return strtol(tg_string(image, image->arch) + sizeof "sm", NULL, 10);
}

/* A cubin runs on its own generation, from its own minor version on. */
static bool cubins_fit(const TgGpu *gpu)
{
    return built_capability(gpu) / 10 == gpu->major && built_capability(gpu) % 10 <= gpu->minor;
}

static void advise_arch(const TgGpu *gpu, TgError *error)
{
    tg_say_more(error, "build it with --arch sm_%d%d%s", gpu->major, gpu->minor,
                gpu->major == TG_HOPPER_MAJOR ? "a" : "");
}

static TgStatus fail_arch(const TgGpu *gpu, const char *reason, TgError *error)
{
    const TgImage *image = gpu->base.program->image;
    tg_say(error, "this program was built for %s and can't be loaded on %s%s; ",
           tg_string(image, image->arch), gpu->base.name, reason);
    if (gpu->major < OLDEST_MAJOR)
        tg_say_more(error,
                    "that GPU is an sm_%d%d, and tgc needs sm_%d0 or later, so build with --target cpu",
                    gpu->major, gpu->minor, OLDEST_MAJOR);
    else
        advise_arch(gpu, error);
    return TG_ERROR_DEVICE;
}

TgStatus tg_gpu_check_arch(const TgGpu *gpu, TgError *error)
{
    const TgImage *image = gpu->base.program->image;
    if (!image->kernels.count || cubins_fit(gpu))
        return TG_OK;
    bool is_later = gpu->major * 10 + gpu->minor >= built_capability(gpu);
    return is_later && tg_kernel(image, 0)->ptx.count ? TG_OK : fail_arch(gpu, "", error);
}

/* A driver loads the cubins of no Toolkit of a later major version, and no PTX that is newer than itself. */
static TgStatus fail_old_driver(const TgGpu *gpu, TgError *error)
{
    enum { PER_MAJOR = 1000, PER_MINOR = 10 };
    int version;
    TG_TRY(TG_CUDA(&gpu->driver, error, cuDriverGetVersion, &version));
    tg_say(error, "the NVIDIA driver, for CUDA %d.%d, is too old for this program's kernels; update it, or ",
           version / PER_MAJOR, version % PER_MAJOR / PER_MINOR);
    if (cubins_fit(gpu))
        tg_say_more(error, "build it");
    else
        advise_arch(gpu, error);
    tg_say_more(error, " using a CUDA Toolkit %d.x", version / PER_MAJOR);
    return TG_ERROR_DEVICE;
}

/* compute-sanitizer counts a cubin that does not fit as an error, so none is tried. */
static TgStatus load_module(const TgGpu *gpu, const TgKernel *kernel, TgCuHandle *module, TgError *error)
{
    const TgImage *image = gpu->base.program->image;
    int result = TG_CU_NO_BINARY_FOR_GPU;
    if (kernel->cubin.count && cubins_fit(gpu))
        result = gpu->driver.cuModuleLoadData(module, tg_span(image, kernel->cubin));
    if (is_refusal(result) && kernel->ptx.count)
        result = gpu->driver.cuModuleLoadData(module, tg_span(image, kernel->ptx));
    bool lacks_compiler = result == TG_CU_NO_JIT_COMPILER || result == TG_CU_JIT_DISABLED;
    if (!is_refusal(result) && !lacks_compiler && result != TG_CU_UNSUPPORTED_PTX_VERSION)
        return tg_cuda_check(&gpu->driver, result, "cuModuleLoadData", error);
    if (cubins_fit(gpu) || result == TG_CU_UNSUPPORTED_PTX_VERSION)
        return fail_old_driver(gpu, error);
    return fail_arch(gpu, lacks_compiler ? ", as the driver's PTX compiler is missing or turned off" : "",
                     error);
}

static TgStatus configure(const TgGpu *gpu, const TgKernel *kernel, TgCuHandle function, TgError *error)
{
    const TgCudaDriver *driver = &gpu->driver;
    if (kernel->shared_bytes > gpu->most_shared_bytes)
        return fail_arch(gpu, ", which has too little shared memory", error);
    int shared_bytes = kernel->shared_bytes, static_bytes;
    /* A hand-written kernel may ask for any amount, as the dims change. */
    if (!kernel->threads) {
        TG_TRY(TG_CUDA(driver, error, cuFuncGetAttribute, &static_bytes, TG_CU_FUNCTION_STATIC_SHARED_BYTES,
                       function));
        shared_bytes = gpu->most_shared_bytes - static_bytes;
    }
    if (shared_bytes)
        TG_TRY(TG_CUDA(driver, error, cuFuncSetAttribute, function, TG_CU_FUNCTION_DYNAMIC_SHARED_BYTES,
                       shared_bytes));
    if (kernel->cluster > PORTABLE_CLUSTER)
        TG_TRY(TG_CUDA(driver, error, cuFuncSetAttribute, function, TG_CU_FUNCTION_LARGE_CLUSTERS, 1));
    return TG_OK;
}

static bool share_a_module(const TgKernel *a, const TgKernel *b)
{
    return a->cubin.count ? a->cubin.offset == b->cubin.offset : a->ptx.offset == b->ptx.offset;
}

TgStatus tg_gpu_load_kernels(TgGpu *gpu, TgError *error)
{
    const TgImage *image = gpu->base.program->image;
    gpu->kernels = calloc(image->kernels.count + 1, sizeof *gpu->kernels);
    if (!gpu->kernels)
        return TG_NO_MEMORY(error);
    TgCuHandle module = NULL;
    for (uint32_t i = 0; i < image->kernels.count; i++) {
        const TgKernel *kernel = tg_kernel(image, i);
        TgGpuKernel *loaded = &gpu->kernels[i];
        if (i == 0 || !share_a_module(kernel, kernel - 1)) {
            TG_TRY(load_module(gpu, kernel, &module, error));
            loaded->module = module;
        }
        TG_TRY(TG_CUDA(&gpu->driver, error, cuModuleGetFunction, &loaded->function, module,
                       tg_string(image, kernel->name)));
        TG_TRY(configure(gpu, kernel, loaded->function, error));
    }
    return TG_OK;
}

static TgStatus load_own(const TgGpu *gpu, TgGpuKernel *kernel, const char *ptx, const char *name,
                         TgError *error)
{
    TgCuHandle handle;
    if (!kernel->module) {
        TG_TRY(TG_CUDA(&gpu->driver, error, cuModuleLoadData, &handle, ptx));
        kernel->module = handle;
    }
    if (!kernel->function) {
        TG_TRY(TG_CUDA(&gpu->driver, error, cuModuleGetFunction, &handle, kernel->module, name));
        kernel->function = handle;
    }
    return TG_OK;
}

TgStatus tg_gpu_load_own(TgGpu *gpu, TgGpuKernel *kernel, const char *ptx, const char *name, TgError *error)
{
    pthread_mutex_lock(&gpu->load_lock);
    TgStatus status = load_own(gpu, kernel, ptx, name, error);
    pthread_mutex_unlock(&gpu->load_lock);
    return status;
}

void tg_gpu_unload_kernels(TgGpu *gpu)
{
    for (uint32_t i = 0; i < gpu->base.program->image->kernels.count; i++)
        if (gpu->kernels[i].module)
            gpu->driver.cuModuleUnload(gpu->kernels[i].module);
    if (gpu->gather.module)
        gpu->driver.cuModuleUnload(gpu->gather.module);
    if (gpu->decide.module)
        gpu->driver.cuModuleUnload(gpu->decide.module);
}
