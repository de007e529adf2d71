/* Work is done at once, or appended to a graph while its stream is capturing. A graph runs in that order. */
#include "tests/runtime/mock_cuda.h"

#include "runtime/cuda/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 801, MOST_WORDS = 64, MOST_WORKS = 32 };

typedef struct Graph Graph;

typedef struct {
    TgHostKernel function;
    int64_t blocks;
    uint64_t words[MOST_WORDS];
    Graph *body; /* unless NULL, this is a conditional node, whose type is in `blocks` */
} Work;

struct Graph {
    Work works[MOST_WORKS];
    int count, references;
    Graph *unattached; /* the body whose condition has been created, and its node not yet */
    uint64_t condition;
};

/* Also an event, which remembers the capture that it was recorded in. */
typedef struct {
    Graph *capture;
    bool has_joined; /* the capture is another stream's */
} Stream;

MockCuda mock_cuda;
static int context_depth;

#define DECLARE(name, suffix, parameters) int name##suffix parameters;
TG_CUDA_FUNCTIONS(DECLARE)
TG_CUDA_CONDITION_FUNCTIONS(DECLARE)

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "mock: %s needs %s\n", __func__, #condition), abort()))
#define MAY_FAIL()    \
    if (is_refused()) \
    return TG_CU_OUT_OF_MEMORY
#define IN_CONTEXT()            \
    REQUIRE(context_depth > 0); \
    MAY_FAIL()

/* The signatures are the driver's, and a mock needs few of the arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters, readability-identifier-naming, performance-no-int-to-ptr) */

static bool is_refused(void)
{
    return mock_cuda.calls_until_failure ? --mock_cuda.calls_until_failure == 0 : false;
}

static int make(void **made, size_t bytes)
{
    IN_CONTEXT();
    *made = calloc(1, bytes);
    mock_cuda.live++;
    return 0;
}

static int unmake(void *made)
{
    REQUIRE(made && context_depth > 0);
    free(made);
    mock_cuda.live--;
    return 0;
}

static Graph *capture_of(void *stream)
{
    return stream ? ((Stream *)stream)->capture : NULL;
}

static void run(const Work *work)
{
    for (int64_t block = 0; !work->body && block < work->blocks; block++)
        work->function(work->words, block);
    for (bool again = work->body != NULL; again && work->body->condition;
         again = work->blocks == TG_CU_CONDITION_WHILE)
        for (int i = 0; i < work->body->count; i++)
            run(&work->body->works[i]);
}

static int submit(void *stream, Work work)
{
    IN_CONTEXT();
    Graph *graph = capture_of(stream);
    REQUIRE(!graph || graph->count < MOST_WORKS);
    if (graph)
        graph->works[graph->count++] = work;
    else
        run(&work);
    return 0;
}

static void copy_bytes(const uint64_t *words, int64_t block)
{
    memcpy((void *)words[0], (void *)words[1], words[2]);
}

static void set_bytes(const uint64_t *words, int64_t block)
{
    memset((void *)words[0], (int)words[1], words[2]);
}

/* The runtime's own two kernels. */
static void gather(const uint64_t *words, int64_t block)
{
    for (uint64_t i = 0; i < words[2] && block == 0; i++) {
        uint64_t source = words[1];
        for (uint64_t axis = 0, rest = i; axis < words[4]; rest /= words[5 + 2 * axis++])
            source += rest % words[5 + 2 * axis] * words[6 + 2 * axis];
        memcpy((void *)(words[0] + i * words[3]), (void *)source, words[3]);
    }
}

static void decide(const uint64_t *words, int64_t block)
{
    ((Graph *)words[0])->condition =
        (*(uint8_t *)words[1] != 0) != words[2] && !(words[3] && *(int64_t *)words[3]);
}

int cuInit(unsigned flags)
{
    MAY_FAIL();
    return 0;
}
int cuGetErrorName(int result, const char **name)
{
    *name = "CUDA_ERROR_OF_THE_MOCK";
    return 0;
}
int cuGetErrorString(int result, const char **text)
{
    *text = "injected";
    return 0;
}
int cuDeviceGetCount(int *count)
{
    MAY_FAIL();
    *count = 1;
    return 0;
}
int cuDeviceGet(int *device, int number)
{
    MAY_FAIL();
    *device = number;
    return 0;
}
int cuDeviceGetName(char *name, int bytes, int device)
{
    MAY_FAIL();
    snprintf(name, (size_t)bytes, "Mock GPU");
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    MAY_FAIL();
    *value = attribute == TG_CU_DEVICE_MAJOR   ? 9 - mock_cuda.is_another_gpu
             : attribute == TG_CU_DEVICE_MINOR ? 0
                                               : 1 << 10;
    return 0;
}

int cuDevicePrimaryCtxRetain(TgCuHandle *context, int device)
{
    MAY_FAIL();
    *context = &mock_cuda;
    mock_cuda.live++;
    return 0;
}
int cuDevicePrimaryCtxRelease_v2(int device)
{
    REQUIRE(context_depth == 0);
    mock_cuda.live--;
    return 0;
}
int cuCtxPushCurrent_v2(TgCuHandle context)
{
    REQUIRE(context == &mock_cuda);
    MAY_FAIL();
    context_depth++;
    return 0;
}
int cuCtxPopCurrent_v2(TgCuHandle *context)
{
    REQUIRE(context_depth-- > 0);
    return 0;
}
int cuThreadExchangeStreamCaptureMode(int *mode)
{
    *mode = 0;
    return 0;
}

int cuModuleLoadData(TgCuHandle *module, const void *image)
{
    enum { GATHER_WORDS = 5 + 2 * (TG_MAX_RANK + 1), DECIDE_WORDS = 4 };
    bool is_ptx = strncmp(image, ".version", strlen(".version")) == 0;
    if (mock_cuda.is_another_gpu)
        return TG_CU_NO_BINARY_FOR_GPU;
    int result = make(module, sizeof(MockCubin));
    if (result == 0 && is_ptx)
        *(MockCubin *)*module = strstr(image, "tg_gather") ? (MockCubin){gather, GATHER_WORDS}
                                                           : (MockCubin){decide, DECIDE_WORDS};
    else if (result == 0)
        *(MockCubin *)*module = *(const MockCubin *)image;
    return result;
}

int cuModuleUnload(TgCuHandle module)
{
    return unmake(module);
}
int cuModuleGetFunction(TgCuHandle *function, TgCuHandle module, const char *name)
{
    IN_CONTEXT();
    *function = module;
    return 0;
}
int cuFuncSetAttribute(TgCuHandle function, int attribute, int value)
{
    IN_CONTEXT();
    return 0;
}
int cuMemAlloc_v2(void **address, size_t bytes)
{
    REQUIRE(bytes > 0);
    mock_cuda.allocations++;
    return make(address, bytes);
}
int cuMemFree_v2(void *address)
{
    return unmake(address);
}
int cuMemHostAlloc(void **address, size_t bytes, unsigned flags)
{
    return cuMemAlloc_v2(address, bytes);
}
int cuMemFreeHost(void *address)
{
    return unmake(address);
}

int cuMemcpyHtoDAsync_v2(void *target, const void *source, size_t bytes, TgCuHandle stream)
{
    REQUIRE(!capture_of(stream));
    mock_cuda.host_copies++;
    return submit(stream, (Work){copy_bytes, 1, {(uintptr_t)target, (uintptr_t)source, bytes}, NULL});
}

int cuMemcpyDtoHAsync_v2(void *target, const void *source, size_t bytes, TgCuHandle stream)
{
    return cuMemcpyHtoDAsync_v2(target, source, bytes, stream);
}

int cuMemcpyDtoDAsync_v2(void *target, const void *source, size_t bytes, TgCuHandle stream)
{
    mock_cuda.device_copies++;
    return submit(stream, (Work){copy_bytes, 1, {(uintptr_t)target, (uintptr_t)source, bytes}, NULL});
}

int cuMemsetD8Async(void *target, unsigned char value, size_t bytes, TgCuHandle stream)
{
    return submit(stream, (Work){set_bytes, 1, {(uintptr_t)target, value, bytes}, NULL});
}

int cuTensorMapEncodeTiled(TgCuTensorMap *map, int type, uint32_t rank, void *address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                           int interleave, int swizzle, int promotion, int fill)
{
    IN_CONTEXT();
    REQUIRE((uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0 && sizes[0] > 0);
    map->opaque[0] = (uintptr_t)address;
    return 0;
}

int cuLaunchKernelEx(const TgCuLaunch *launch, TgCuHandle function, void **parameters, void **extra)
{
    enum { GATHER_AXES_AT = 5 };
    const MockCubin *kernel = function;
    REQUIRE(launch->grid[0] > 0 && launch->block[0] > 0);
    Work work = {.function = kernel->function, .blocks = launch->grid[0]};
    for (int i = 0; i < kernel->parameters; i++) {
        bool is_axis = kernel->function == gather && i >= GATHER_AXES_AT;
        work.words[i] = is_axis ? ((uint64_t *)parameters[GATHER_AXES_AT])[i - GATHER_AXES_AT]
                                : *(uint64_t *)parameters[i];
    }
    mock_cuda.launches++;
    for (unsigned i = 0; i < launch->attribute_count; i++)
        mock_cuda.early_launches += launch->attributes[i].id == TG_CU_LAUNCH_STARTS_EARLY;
    return submit(launch->stream, work);
}

int cuStreamCreate(TgCuHandle *stream, unsigned flags)
{
    return make(stream, sizeof(Stream));
}
int cuStreamDestroy_v2(TgCuHandle stream)
{
    REQUIRE(!capture_of(stream));
    return unmake(stream);
}
int cuStreamSynchronize(TgCuHandle stream)
{
    IN_CONTEXT();
    REQUIRE(!capture_of(stream));
    mock_cuda.waits++;
    return 0;
}
int cuStreamQuery(TgCuHandle stream)
{
    return cuStreamSynchronize(stream);
}
int cuStreamIsCapturing(TgCuHandle stream, int *status)
{
    IN_CONTEXT();
    *status = capture_of(stream) != NULL;
    return 0;
}

int cuStreamBeginCapture_v2(TgCuHandle stream, int mode)
{
    REQUIRE(stream && !capture_of(stream));
    return make((void **)&((Stream *)stream)->capture, sizeof(Graph));
}

int cuStreamEndCapture(TgCuHandle stream, TgCuHandle *graph)
{
    REQUIRE(capture_of(stream));
    *graph = capture_of(stream);
    ((Stream *)stream)->capture = NULL;
    return 0;
}

int cuGraphInstantiateWithFlags(TgCuHandle *executable, TgCuHandle graph, unsigned long long flags)
{
    IN_CONTEXT();
    ((Graph *)graph)->references++;
    *executable = graph;
    return 0;
}

int cuGraphLaunch(TgCuHandle executable, TgCuHandle stream)
{
    IN_CONTEXT();
    REQUIRE(!capture_of(stream));
    mock_cuda.graph_launches++;
    for (int i = 0; i < ((Graph *)executable)->count; i++)
        run(&((Graph *)executable)->works[i]);
    return 0;
}

int cuGraphDestroy(TgCuHandle handle)
{
    Graph *graph = handle;
    if (!graph || graph->references--)
        return 0;
    for (int i = 0; i < graph->count; i++)
        cuGraphDestroy(graph->works[i].body);
    cuGraphDestroy(graph->unattached);
    return unmake(graph);
}

int cuGraphExecDestroy(TgCuHandle executable)
{
    return cuGraphDestroy(executable);
}
int cuEventCreate(TgCuHandle *event, unsigned flags)
{
    return make(event, sizeof(Stream));
}
int cuEventDestroy_v2(TgCuHandle event)
{
    return unmake(event);
}
int cuEventElapsedTime(float *milliseconds, TgCuHandle start, TgCuHandle end)
{
    IN_CONTEXT();
    *milliseconds = 1;
    return 0;
}

/* Waiting for a captured event draws a stream into the capture, until it records one of its own. */
int cuEventRecord(TgCuHandle event, TgCuHandle stream)
{
    REQUIRE(context_depth > 0);
    ((Stream *)event)->capture = capture_of(stream);
    if (stream && ((Stream *)stream)->has_joined)
        *(Stream *)stream = (Stream){0};
    MAY_FAIL();
    return 0;
}

int cuStreamWaitEvent(TgCuHandle stream, TgCuHandle event, unsigned flags)
{
    IN_CONTEXT();
    if (capture_of(stream))
        REQUIRE(capture_of(stream) == capture_of(event));
    else if (capture_of(event))
        *(Stream *)stream = (Stream){capture_of(event), true};
    return 0;
}

int cuStreamGetCaptureInfo_v3(TgCuHandle stream, int *status, uint64_t *id, TgCuHandle *graph,
                              const TgCuHandle **nodes, const void **edges, size_t *count)
{
    IN_CONTEXT();
    *status = 1;
    *graph = capture_of(stream);
    if (nodes && edges && count)
        *edges = *nodes = NULL, *count = 0;
    return 0;
}

int cuStreamUpdateCaptureDependencies_v2(TgCuHandle stream, TgCuHandle *nodes, const void *edges,
                                         size_t count, unsigned flags)
{
    IN_CONTEXT();
    return 0;
}

int cuStreamBeginCaptureToGraph(TgCuHandle stream, TgCuHandle graph, const TgCuHandle *nodes,
                                const void *edges, size_t count, int mode)
{
    IN_CONTEXT();
    ((Stream *)stream)->capture = graph;
    return 0;
}

int cuGraphConditionalHandleCreate(uint64_t *condition, TgCuHandle graph, TgCuHandle context, unsigned value,
                                   unsigned flags)
{
    int result = mock_cuda.lacks_conditions ? NOT_SUPPORTED
                                            : make((void **)&((Graph *)graph)->unattached, sizeof(Graph));
    *condition = (uintptr_t)((Graph *)graph)->unattached;
    return result;
}

int cuGraphAddNode_v2(TgCuHandle *node, TgCuHandle handle, const TgCuHandle *before, const void *edges,
                      size_t count, TgCuConditionalNode *parameters)
{
    IN_CONTEXT();
    Graph *graph = handle;
    REQUIRE(parameters->condition == (uintptr_t)graph->unattached && parameters->body_count == 1);
    Work *work = *node = &graph->works[graph->count++];
    *work = (Work){.blocks = parameters->type, .body = graph->unattached};
    graph->unattached = NULL;
    parameters->bodies = (TgCuHandle *)&work->body;
    return 0;
}

/* NOLINTEND(misc-unused-parameters, readability-identifier-naming, performance-no-int-to-ptr) */
