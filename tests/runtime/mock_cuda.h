/* A stand-in for libcuda.so.1, which runs host functions as kernels and refuses what the real one's docs
 * forbid. */
#ifndef TG_TESTS_RUNTIME_MOCK_CUDA_H
#define TG_TESTS_RUNTIME_MOCK_CUDA_H

#include "runtime/abi.h"

/* What the mock takes for a cubin. */
typedef struct {
    TgHostKernel function;
    int64_t parameters;
} MockCubin;

/* The mock's settings and counts, under the symbol `mock_cuda`. It serves one thread. */
typedef struct {
    int64_t calls_until_failure; /* unless 0, counts down, and the call that ends it fails */
    int32_t is_another_gpu, lacks_conditions;
    int64_t live; /* allocations, modules, streams, events, graphs and references to the context */
    int64_t launches, early_launches, graph_launches, host_copies, device_copies, allocations, waits;
} MockCuda;

#endif
