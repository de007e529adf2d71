/* The part of the CUDA driver API that the runtime uses, declared here so that building needs no Toolkit.
 * The layouts and numbers are those of CUDA 12's cuda.h, which later drivers keep. */
#ifndef TG_RUNTIME_CUDA_DRIVER_H
#define TG_RUNTIME_CUDA_DRIVER_H

#include "runtime/tg.h"

#include <stdbool.h>
#include <stddef.h>

/* Every handle is a pointer, and a device address is passed as one. */
typedef void *TgCuHandle;

enum {
    TG_CU_SUCCESS = 0,
    TG_CU_OUT_OF_MEMORY = 2,
    TG_CU_STUB_LIBRARY = 34,
    TG_CU_NO_DEVICE = 100,
    TG_CU_INVALID_IMAGE = 200,
    TG_CU_NO_BINARY_FOR_GPU = 209,
    TG_CU_INVALID_PTX = 218,
    TG_CU_NO_JIT_COMPILER = 221,
    TG_CU_UNSUPPORTED_PTX_VERSION = 222,
    TG_CU_JIT_DISABLED = 223,
    TG_CU_INVALID_SOURCE = 300,
    TG_CU_NOT_READY = 600,
};

/* X(name after CUDA_ERROR_, number) for each sticky error: one that the process can't recover from. */
/* clang-format off */
#define TG_CUDA_STICKY_ERRORS(X) \
    X(CONTAINED, 226) \
    X(ILLEGAL_ADDRESS, 700) \
    X(LAUNCH_TIMEOUT, 702) \
    X(ASSERT, 710) \
    X(HARDWARE_STACK_ERROR, 714) \
    X(ILLEGAL_INSTRUCTION, 715) \
    X(MISALIGNED_ADDRESS, 716) \
    X(INVALID_ADDRESS_SPACE, 717) \
    X(INVALID_PC, 718) \
    X(LAUNCH_FAILED, 719) \
    X(TENSOR_MEMORY_LEAK, 721) \
    X(MPS_CLIENT_TERMINATED, 810) \
    X(EXTERNAL_DEVICE, 911)
/* clang-format on */

enum {
    TG_CU_DEVICE_KILOHERTZ = 13,
    TG_CU_DEVICE_SM_COUNT = 16,
    TG_CU_DEVICE_MEMORY_KILOHERTZ = 36,
    TG_CU_DEVICE_MEMORY_BUS_BITS = 37,
    TG_CU_DEVICE_SM_THREADS = 39,
    TG_CU_DEVICE_MAJOR = 75,
    TG_CU_DEVICE_MINOR = 76,
    TG_CU_DEVICE_MOST_SHARED_BYTES = 97,
};

enum {
    TG_CU_FUNCTION_STATIC_SHARED_BYTES = 1,
    TG_CU_FUNCTION_REGISTERS = 4,
    TG_CU_FUNCTION_DYNAMIC_SHARED_BYTES = 8,
    TG_CU_FUNCTION_LARGE_CLUSTERS = 14
};
enum { TG_CU_LAUNCH_CLUSTER = 4, TG_CU_LAUNCH_PDL = 6 };
enum { TG_CU_HOST_PORTABLE = 1, TG_CU_HOST_MAPPED = 2 };
enum {
    TG_CU_STREAM_NON_BLOCKING = 1,
    TG_CU_CAPTURE_RELAXED = 2,
    TG_CU_SET_DEPENDENCIES = 1,
    TG_CU_EVENT_UNTIMED = 2
};
enum { TG_CU_NODE_CONDITIONAL = 13, TG_CU_CONDITION_IF = 0, TG_CU_CONDITION_WHILE = 1 };
enum { TG_CU_MAP_U8 = 0, TG_CU_MAP_U16 = 1, TG_CU_MAP_U32 = 2, TG_CU_MAP_U64 = 4, TG_CU_MAP_TF32 = 11 };
enum { TG_CU_SWIZZLE_NONE, TG_CU_SWIZZLE_32, TG_CU_SWIZZLE_64, TG_CU_SWIZZLE_128 };
enum { TG_CU_INTERLEAVE_NONE = 0, TG_CU_L2_PROMOTION_128 = 2, TG_CU_FILL_ZERO = 0 };

typedef struct {
    _Alignas(128) uint64_t opaque[16];
} TgCuTensorMap;

typedef struct {
    int id;
    _Alignas(8) unsigned value[16];
} TgCuLaunchAttribute;

typedef struct {
    unsigned grid[3], block[3];
    unsigned shared_bytes;
    TgCuHandle stream;
    TgCuLaunchAttribute *attributes;
    unsigned attribute_count;
} TgCuLaunch;

/* A CUgraphNodeParams for a conditional node. */
typedef struct {
    int node_type, reserved[3];
    uint64_t condition;
    int type;
    unsigned body_count;
    TgCuHandle *bodies;
    TgCuHandle context;
    uint64_t zeros[26];
} TgCuConditionalNode;

/* X(name, the suffix of its symbol, parameters). Each returns a CUresult. */
/* clang-format off */
#define TG_CUDA_FUNCTIONS(X) \
    X(cuInit, , (unsigned flags)) \
    X(cuDriverGetVersion, , (int *version)) \
    X(cuGetErrorName, , (int result, const char **name)) \
    X(cuGetErrorString, , (int result, const char **text)) \
    X(cuDeviceGetCount, , (int *count)) \
    X(cuDeviceGet, , (int *device, int number)) \
    X(cuDeviceGetName, , (char *name, int bytes, int device)) \
    X(cuDeviceGetAttribute, , (int *value, int attribute, int device)) \
    X(cuDevicePrimaryCtxRetain, , (TgCuHandle *context, int device)) \
    X(cuDevicePrimaryCtxRelease, _v2, (int device)) \
    X(cuCtxPushCurrent, _v2, (TgCuHandle context)) \
    X(cuCtxPopCurrent, _v2, (TgCuHandle *context)) \
    X(cuThreadExchangeStreamCaptureMode, , (int *mode)) \
    X(cuModuleLoadData, , (TgCuHandle *module, const void *image)) \
    X(cuModuleUnload, , (TgCuHandle module)) \
    X(cuModuleGetFunction, , (TgCuHandle *function, TgCuHandle module, const char *name)) \
    X(cuFuncGetAttribute, , (int *value, int attribute, TgCuHandle function)) \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, , \
      (int *blocks, TgCuHandle function, int threads, size_t shared_bytes)) \
    X(cuFuncSetAttribute, , (TgCuHandle function, int attribute, int value)) \
    X(cuMemAlloc, _v2, (void **address, size_t bytes)) \
    X(cuMemFree, _v2, (void *address)) \
    X(cuMemHostAlloc, , (void **address, size_t bytes, unsigned flags)) \
    X(cuMemFreeHost, , (void *address)) \
    X(cuMemcpyHtoDAsync, _v2, (void *target, const void *source, size_t bytes, TgCuHandle stream)) \
    X(cuMemcpyDtoHAsync, _v2, (void *target, const void *source, size_t bytes, TgCuHandle stream)) \
    X(cuMemcpyDtoDAsync, _v2, (void *target, const void *source, size_t bytes, TgCuHandle stream)) \
    X(cuMemsetD8Async, , (void *target, unsigned char value, size_t bytes, TgCuHandle stream)) \
    X(cuTensorMapEncodeTiled, , (TgCuTensorMap *map, int type, uint32_t rank, void *address, \
                                 const uint64_t *sizes, const uint64_t *strides, const uint32_t *box, \
                                 const uint32_t *steps, int interleave, int swizzle, int promotion, int fill)) \
    X(cuLaunchKernelEx, , (const TgCuLaunch *launch, TgCuHandle function, void **parameters, void **extra)) \
    X(cuStreamCreate, , (TgCuHandle *stream, unsigned flags)) \
    X(cuStreamDestroy, _v2, (TgCuHandle stream)) \
    X(cuStreamSynchronize, , (TgCuHandle stream)) \
    X(cuStreamQuery, , (TgCuHandle stream)) \
    X(cuStreamWaitEvent, , (TgCuHandle stream, TgCuHandle event, unsigned flags)) \
    X(cuStreamIsCapturing, , (TgCuHandle stream, int *status)) \
    X(cuStreamBeginCapture, _v2, (TgCuHandle stream, int mode)) \
    X(cuStreamEndCapture, , (TgCuHandle stream, TgCuHandle *graph)) \
    X(cuGraphInstantiateWithFlags, , (TgCuHandle *executable, TgCuHandle graph, unsigned long long flags)) \
    X(cuGraphLaunch, , (TgCuHandle executable, TgCuHandle stream)) \
    X(cuGraphDestroy, , (TgCuHandle graph)) \
    X(cuGraphExecDestroy, , (TgCuHandle executable)) \
    X(cuEventCreate, , (TgCuHandle *event, unsigned flags)) \
    X(cuEventQuery, , (TgCuHandle event)) \
    X(cuEventRecord, , (TgCuHandle event, TgCuHandle stream)) \
    X(cuEventElapsedTime, , (float *milliseconds, TgCuHandle start, TgCuHandle end)) \
    X(cuEventDestroy, _v2, (TgCuHandle event))

/* These functions serve conditional nodes, and older drivers lack them. */
#define TG_CUDA_CONDITION_FUNCTIONS(X) \
    X(cuStreamGetCaptureInfo, _v3, (TgCuHandle stream, int *status, uint64_t *id, TgCuHandle *graph, \
                                    const TgCuHandle **nodes, const void **edges, size_t *count)) \
    X(cuStreamUpdateCaptureDependencies, _v2, (TgCuHandle stream, TgCuHandle *nodes, const void *edges, \
                                               size_t count, unsigned flags)) \
    X(cuStreamBeginCaptureToGraph, , (TgCuHandle stream, TgCuHandle graph, const TgCuHandle *nodes, \
                                      const void *edges, size_t count, int mode)) \
    X(cuGraphConditionalHandleCreate, , (uint64_t *condition, TgCuHandle graph, TgCuHandle context, \
                                         unsigned value, unsigned flags)) \
    X(cuGraphAddNode, _v2, (TgCuHandle *node, TgCuHandle graph, const TgCuHandle *before, const void *edges, \
                            size_t count, TgCuConditionalNode *parameters))
/* clang-format on */

typedef struct {
    void *library;
    bool has_conditions;
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define TG_DECLARE(name, suffix, parameters) int(*name) parameters;
    TG_CUDA_FUNCTIONS(TG_DECLARE)
    TG_CUDA_CONDITION_FUNCTIONS(TG_DECLARE)
#undef TG_DECLARE
} TgCudaDriver;

/* Loads and initializes the driver. Close it whether or not that succeeded. */
TgStatus tg_cuda_driver_open(TgCudaDriver *driver, TgError *error);
void tg_cuda_driver_close(TgCudaDriver *driver);

TgStatus tg_cuda_check(const TgCudaDriver *driver, int result, const char *function, TgError *error);

/* Calls a function of the driver, and gives a TgStatus. Only those that release something are called
 * directly, since their failure leaves nothing to do. */
#define TG_CUDA(driver, error, name, ...) tg_cuda_check(driver, (driver)->name(__VA_ARGS__), #name, error)

#endif
