#include "ir/target.h"

#include <stdlib.h>
#include <string.h>

#include "ir/base/arena.h"

enum { OLDEST_GPU = 80, TYPICAL_GPU_PROCESSORS = 108, GPU_VECTOR_BYTES = 16 };

/* The first is the default. */
static const Target CPUS[] = {
    {.kind = TARGET_CPU, .arch = "x86-64-v3", .vector_bytes = 32, .processors = 8},
    {.kind = TARGET_CPU, .arch = "x86-64-v4", .vector_bytes = 64, .processors = 8},
};

static const Target HOPPER = {
    .arch = "sm_90a", .is_gpu = true, .has_wgmma = true, .vector_bytes = GPU_VECTOR_BYTES, .processors = 132};

static bool init_cpu(Target *target, const char *arch)
{
    for (int i = 0; i < COUNT_OF(CPUS); i++) {
        if (!arch || strcmp(arch, CPUS[i].arch) == 0) {
            *target = CPUS[i];
            return true;
        }
    }
    return false;
}

/* "sm_" and two or three digits. */
static bool is_plain_gpu(const char *arch)
{
    if (strncmp(arch, "sm_", strlen("sm_")) != 0)
        return false;
    const char *number = arch + strlen("sm_");
    size_t digits = strspn(number, "0123456789");
    return digits <= 3 && !number[digits] && number[0] != '0' && strtol(number, NULL, 10) >= OLDEST_GPU;
}

bool target_init(Target *target, TargetKind kind, const char *arch)
{
    if (kind == TARGET_CPU)
        return init_cpu(target, arch);
    if (!arch || strcmp(arch, HOPPER.arch) == 0)
        *target = HOPPER;
    else if (is_plain_gpu(arch))
        *target = (Target){.arch = arch,
                           .is_gpu = true,
                           .vector_bytes = GPU_VECTOR_BYTES,
                           .processors = TYPICAL_GPU_PROCESSORS};
    else
        return false;
    target->kind = kind;
    return true;
}
