/* Looks at this machine for the default target and for the parts of the CUDA Toolkit that a build needs. */
#include "driver/toolchain/machine.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver/system.h"
#include "runtime/base/cpu_level.h"
#include "runtime/cuda/driver.h"

/* The cost models divide the SMs into groups, so they never plan for fewer than this. */
enum { LEAST_SMS = 16 };

enum { NO_GPU = 0, OLDEST_GPU = 80 };

typedef struct {
    int capability; /* 90 for an H100, or NO_GPU */
    int sm_count;
} Gpu;

static Gpu first_gpu(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!driver)
        return (Gpu){NO_GPU};
    int (*init)(unsigned) = (int (*)(unsigned))dlsym(driver, "cuInit");
    int (*get_device)(int *, int) = (int (*)(int *, int))dlsym(driver, "cuDeviceGet");
    int (*get_attribute)(int *, int, int) = (int (*)(int *, int, int))dlsym(driver, "cuDeviceGetAttribute");
    int device, major, minor, sm_count;
    if (!init || !get_device || !get_attribute || init(0) || get_device(&device, 0) ||
        get_attribute(&major, TG_CU_DEVICE_MAJOR, device) ||
        get_attribute(&minor, TG_CU_DEVICE_MINOR, device) ||
        get_attribute(&sm_count, TG_CU_DEVICE_SM_COUNT, device))
        return (Gpu){NO_GPU};
    return (Gpu){major * 10 + minor, sm_count};
}

/* Prefers the architecture that ends in `a`, which has the instructions that only this GPU has. For a GPU
 * that tgc does not know, the driver compiles the PTX of the oldest. */
static Target target_of_gpu(Context *ctx, Gpu gpu)
{
    if (gpu.capability < OLDEST_GPU)
        fail(ctx,
             "this machine's GPU is an sm_%d, and the cuda target needs sm_%d or later; use --target cpu, or "
             "give "
             "--arch to build for another machine",
             gpu.capability, OLDEST_GPU);
    Target target;
    if (!target_init(&target, TARGET_CUDA, arena_printf(&ctx->arena, "sm_%da", gpu.capability)) &&
        !target_init(&target, TARGET_CUDA, arena_printf(&ctx->arena, "sm_%d", gpu.capability)))
        target_init(&target, TARGET_CUDA, arena_printf(&ctx->arena, "sm_%d", OLDEST_GPU));
    target.sm_count = gpu.sm_count < LEAST_SMS ? LEAST_SMS : gpu.sm_count;
    return target;
}

static Target host_target(Context *ctx)
{
    int level = tg_cpu_level();
    if (!level)
        fail(ctx, "this processor lacks AVX2 or FMA; to build for another machine, give --arch x86-64-v3");
    Target target;
    target_init(&target, TARGET_CPU, arena_printf(&ctx->arena, "x86-64-v%d", level));
    return target;
}

static const char *architecture_names(Context *ctx, TargetKind kind)
{
    Text text = {.arena = &ctx->arena};
    const char *last = NULL;
    for (int i = 0; target_architecture(i); i++) {
        if (!target_takes(kind, target_architecture(i)))
            continue;
        if (last)
            text_printf(&text, "%s%s", text.length ? ", " : "", last);
        last = target_architecture(i)->arch;
    }
    text_printf(&text, "%s%s", text.length ? " or " : "", last);
    if (kind == TARGET_CUDA)
        text_puts(&text, ", and any later GPU runs a build for sm_80");
    return text_string(&text);
}

/* With `arch`, nothing depends on this machine. */
static Target named_target(Context *ctx, TargetKind kind, const char *arch)
{
    if (!arch && kind == TARGET_CPU)
        return host_target(ctx);
    Gpu gpu = !arch && kind == TARGET_CUDA ? first_gpu() : (Gpu){NO_GPU};
    if (gpu.capability != NO_GPU)
        return target_of_gpu(ctx, gpu);
    Target target;
    if (!target_init(&target, kind, arch))
        fail(ctx, "'%s' is not an architecture of this target; it takes %s", arch,
             architecture_names(ctx, kind));
    return target;
}

static Target automatic_target(Context *ctx, const char *arch)
{
    Target target;
    const char *reason = "";
    if (!arch) {
        Gpu gpu = first_gpu();
        target = gpu.capability >= OLDEST_GPU ? target_of_gpu(ctx, gpu) : host_target(ctx);
        if (!target.is_gpu)
            reason = gpu.capability == NO_GPU ? ", as no GPU was found" : ", as the GPU is older than sm_80";
    } else if (!target_init(&target, TARGET_CUDA, arch) && !target_init(&target, TARGET_CPU, arch) &&
               !target_init(&target, TARGET_HIP, arch)) {
        fail(ctx,
             "'%s' is not an architecture that tgc knows; for cpu it takes %s; for cuda it takes %s; for hip "
             "it takes %s",
             arch, architecture_names(ctx, TARGET_CPU), architecture_names(ctx, TARGET_CUDA),
             architecture_names(ctx, TARGET_HIP));
    }
    fprintf(ctx->errors, "tgc: target is %s (%s)%s\n",
            target.kind == TARGET_HIP ? "hip"
            : target.is_gpu           ? "cuda"
                                      : "cpu",
            target.arch, reason);
    return target;
}

Target machine_target(Context *ctx, WantedTarget wanted, const char *arch)
{
    static const TargetKind KINDS[] = {[WANT_CUDA] = TARGET_CUDA,
                                       [WANT_CUDA_SIM] = TARGET_CUDA_SIM,
                                       [WANT_CPU] = TARGET_CPU,
                                       [WANT_OPENCL] = TARGET_OPENCL,
                                       [WANT_HIP] = TARGET_HIP};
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
             "the cuda target needs %s, which is not in %s. Install the CUDA Toolkit 12.4 or later (its "
             "cuda-nvcc package "
             "is enough) and set CUDA_HOME to its folder, or use --target cpu",
             file,
             variable ? arena_printf(&ctx->arena, "%s ('%s')", variable, environment(variable))
                      : "a toolkit on PATH or in /usr/local/cuda");
    return path;
}

bool machine_has_gpu(void)
{
    return first_gpu().capability >= OLDEST_GPU;
}

bool machine_has_ptxas(Context *ctx)
{
    return find_in_toolkit(ctx, PTXAS);
}

bool machine_suits_cuda(Context *ctx)
{
    int capability = first_gpu().capability;
    return (capability == NO_GPU || capability >= OLDEST_GPU) && find_in_toolkit(ctx, LIBDEVICE);
}

const char *machine_ptxas(Context *ctx)
{
    return require_in_toolkit(ctx, PTXAS);
}

const char *machine_nvcc(Context *ctx)
{
    return require_in_toolkit(ctx, "bin/nvcc");
}

const char *machine_libdevice(Context *ctx)
{
    return require_in_toolkit(ctx, LIBDEVICE);
}
