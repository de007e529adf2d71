/* Kernels for the simulation, each of which can have one flaw planted in it. */
#ifndef TG_TESTS_RUNTIME_SIM_CHECK_H
#define TG_TESTS_RUNTIME_SIM_CHECK_H

#include "runtime/sim/abi.h"
#include "tests/runtime/fixture.h"

#include <string.h>

/* The input and the output are SIDE x SIDE. `half` is the input in bf16. */
enum { SIDE = 256, ELEMENTS = SIDE * SIDE };
enum { ARGUMENT_X, ARGUMENT_HALF, ARGUMENT_Y, ARGUMENT_COUNTERS, ARGUMENT_FLAW, ARGUMENT_HALF_MAP };

typedef struct {
    const char *name;
    TgHostKernel function;
    TgKernel kernel;
    int64_t blocks;
    int swizzle_bytes; /* of the map of `half`, whose box has 64 rows of this length, or of 16 bytes */
    float (*expected)(const float *x, int position);
} SimCase;

/* Both end with a case that has no name. */
extern const SimCase THREAD_CASES[], TILE_CASES[];

static inline bool has_flaw(const uint64_t *arguments, const char *flaw)
{
    return strcmp(argument(arguments, ARGUMENT_FLAW), flaw) == 0;
}

static inline float *global_float(const uint64_t *arguments, int index, int64_t position, TgSimAccess access)
{
    return tg_sim_global(argument(arguments, index), 4 * position, 4, 4, access);
}

static inline float *shared_float(int position, TgSimAccess access)
{
    return tg_sim_shared(4 * position, 4, 4, access);
}

#endif
