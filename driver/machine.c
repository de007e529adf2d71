/* Looks at this machine for the default target and for the parts of the CUDA Toolkit that a build needs. */
#include "driver/machine.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver/system.h"
#include "runtime/processor.h"

/* CUdevice_attribute's values; the compiler builds without CUDA's headers. */
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

enum { NO_GPU = 0 };

/* Of the first GPU: 90 for an H100. */
static int gpu_capability(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!driver)
        return NO_GPU;
    int (*init)(unsigned) = (int (*)(unsigned))dlsym(driver, "cuInit");
    int (*get_device)(int *, int) = (int (*)(int *, int))dlsym(driver, "cuDeviceGet");
    int (*get_attribute)(int *, int, int) = (int (*)(int *, int, int))dlsym(driver, "cuDeviceGetAttribute");
    int device, major, minor;
    if (!init || !get_device || !get_attribute || init(0) || get_device(&device, 0) ||
        get_attribute(&major, CAPABILITY_MAJOR, device) || get_attribute(&minor, CAPABILITY_MINOR, device))
        return NO_GPU;
    return major * 10 + minor;
}

/* Prefers the architecture that ends in `a`, which has the instructions that only this GPU has. */
static bool fit_gpu(Context *ctx, Target *target, int capability)
{
    return target_init(target, TARGET_CUDA, arena_printf(&ctx->arena, "sm_%da", capability)) ||
           target_init(target, TARGET_CUDA, arena_printf(&ctx->arena, "sm_%d", capability));
}

static Target host_target(Context *ctx)
{
    int level = tg_processor_level();
    if (!level)
        fail(ctx, "this processor lacks AVX2 or FMA; to build for another machine, give --arch x86-64-v3");
    Target target;
    target_init(&target, TARGET_CPU, arena_printf(&ctx->arena, "x86-64-v%d", level));
    return target;
}

static Target named_target(Context *ctx, TargetKind kind, const char *arch)
{
    Target target;
    if (!arch && kind == TARGET_CPU)
        return host_target(ctx);
    if (!arch && kind == TARGET_CUDA && fit_gpu(ctx, &target, gpu_capability()))
        return target;
    if (!target_init(&target, kind, arch))
        fail(ctx, "'%s' is not an architecture of this target; it takes %s", arch,
             kind == TARGET_CPU ? "x86-64-v3 or x86-64-v4" : "sm_90a, or sm_80 and later");
    return target;
}

static Target automatic_target(Context *ctx, const char *arch)
{
    Target target;
    const char *reason = "";
    if (arch) {
        target = named_target(ctx, strncmp(arch, "sm_", strlen("sm_")) == 0 ? TARGET_CUDA : TARGET_CPU, arch);
    } else {
        int capability = gpu_capability();
        if (!fit_gpu(ctx, &target, capability)) {
            target = host_target(ctx);
            reason = capability == NO_GPU ? ", as no GPU was found" : ", as the GPU is older than sm_80";
        }
    }
    fprintf(ctx->errors, "tgc: target is %s (%s)%s\n", target.is_gpu ? "cuda" : "cpu", target.arch, reason);
    return target;
}

Target machine_target(Context *ctx, WantedTarget wanted, const char *arch)
{
    static const TargetKind KINDS[] = {
        [WANT_CUDA] = TARGET_CUDA, [WANT_CUDA_SIM] = TARGET_CUDA_SIM, [WANT_CPU] = TARGET_CPU};
    if (arch && strcmp(arch, "sm_90") == 0)
        fprintf(ctx->errors, "tgc: note: sm_90 gets the general kernels; those of sm_90a are much faster\n");
    return wanted == WANT_AUTO ? automatic_target(ctx, arch) : named_target(ctx, KINDS[wanted], arch);
}

/* The folder above the bin/ that holds the ptxas on PATH, or NULL. */
static const char *toolkit_on_path(Context *ctx)
{
    const char *ptxas = find_program(ctx, "ptxas");
    char resolved[PATH_MAX];
    if (!ptxas || !realpath(ptxas, resolved))
        return NULL;
    return arena_printf(&ctx->arena, "%.*s..", (int)(path_name(resolved) - resolved), resolved);
}

static const char PTXAS[] = "bin/ptxas";
static const char LIBDEVICE[] = "nvvm/libdevice/libdevice.10.bc";

/* The variable that names the toolkit, or NULL. It rules out the others, so that a build never silently uses
 * another version than the one asked for. */
static const char *toolkit_variable(void)
{
    return environment("CUDA_HOME") ? "CUDA_HOME" : environment("CUDA_PATH") ? "CUDA_PATH" : NULL;
}

/* `file` is relative to a toolkit's root. NULL if it is nowhere. */
static const char *find_in_toolkit(Context *ctx, const char *file)
{
    const char *variable = toolkit_variable();
    /* The last is where Debian's nvidia-cuda-toolkit keeps libdevice. */
    const char *roots[] = {variable ? environment(variable) : toolkit_on_path(ctx), "/usr/local/cuda",
                           "/usr/lib/cuda"};
    for (int i = 0; i < (variable ? 1 : COUNT_OF(roots)); i++)
        if (roots[i] && access(path_join(ctx, roots[i], file), R_OK) == 0)
            return path_join(ctx, roots[i], file);
    return NULL;
}

static const char *require_in_toolkit(Context *ctx, const char *file)
{
    const char *path = find_in_toolkit(ctx, file);
    const char *variable = toolkit_variable();
    if (!path)
        fail(ctx,
             "the cuda target needs %s, which is not in %s. Install the CUDA Toolkit (its cuda-nvcc package "
             "is enough) and set CUDA_HOME to its folder, or use --target cpu",
             file,
             variable ? arena_printf(&ctx->arena, "%s ('%s')", variable, environment(variable))
                      : "a toolkit on PATH or in /usr/local/cuda");
    return path;
}

bool machine_has_toolkit(Context *ctx)
{
    return find_in_toolkit(ctx, LIBDEVICE);
}

const char *machine_ptxas(Context *ctx)
{
    return require_in_toolkit(ctx, PTXAS);
}

const char *machine_libdevice(Context *ctx)
{
    return require_in_toolkit(ctx, LIBDEVICE);
}
