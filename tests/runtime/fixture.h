/* Builds images by hand, so that the runtime can be tested with kernels written in C, faulty ones too. */
#ifndef TG_TESTS_RUNTIME_FIXTURE_H
#define TG_TESTS_RUNTIME_FIXTURE_H

#include "runtime/base/element.h"
#include "runtime/call/hooks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

#define CHECK(condition)   \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))

enum { FIXTURE_BYTES = 1 << 16, FIXTURE_ITEMS = 128 };

/* Starts as zeros. It has one entry, "main", to which every dim, input, output, temporary and step belongs.
 */
typedef struct {
    union {
        TgImage image;
        char bytes[FIXTURE_BYTES];
    };
    uint32_t used;
    TgDim dims[FIXTURE_ITEMS];
    TgSize sizes[FIXTURE_ITEMS];
    TgBuffer buffers[FIXTURE_ITEMS];
    TgTensorMap maps[FIXTURE_ITEMS];
    TgCheck checks[FIXTURE_ITEMS];
    TgKernel kernels[FIXTURE_ITEMS];
    TgHostKernel functions[FIXTURE_ITEMS];
    TgStep steps[FIXTURE_ITEMS];
    int dim_count, size_count, buffer_count, map_count, check_count, kernel_count, step_count;
    TgProgram program;
} Fixture;

TgSpan fixture_put(Fixture *fixture, const void *items, int count, size_t item_bytes);
TgString fixture_string(Fixture *fixture, const char *text);
TgSizeRef fixture_size(Fixture *fixture, TgSize size);
TgSizeRef fixture_constant(Fixture *fixture, int64_t value);
TgSizeRef fixture_dim(Fixture *fixture, const char *name, int64_t min, int64_t max);

/* A vector. A temporary lives through all steps. */
int fixture_buffer(Fixture *fixture, TgBufferKind kind, const char *name, TgDType dtype, TgSizeRef length);

/* The kernel's `cubin` is one for the mock driver. */
TgStep *fixture_step(Fixture *fixture, const char *name, TgKernel kernel, TgHostKernel function,
                     TgSizeRef blocks, const TgArgument *arguments, int count);

const TgProgram *fixture_finish(Fixture *fixture, TgTarget target, const char *arch);

static inline void *argument(const uint64_t *arguments, int index)
{
    void *pointer;
    memcpy(&pointer, &arguments[index], sizeof pointer);
    return pointer;
}

static inline TgArgument reads(int buffer)
{
    return (TgArgument){TG_ARGUMENT_BUFFER, buffer, .is_written = false};
}

static inline TgArgument writes(int buffer)
{
    return (TgArgument){TG_ARGUMENT_BUFFER, buffer, .is_written = true};
}

static inline DLTensor host_vector(void *data, TgDType dtype, int64_t *length)
{
    return (DLTensor){.data = data,
                      .device = {kDLCPU, 0},
                      .ndim = 1,
                      .dtype = tg_element_to_dlpack(dtype),
                      .shape = length};
}

#endif
