/* Work is done at once, or appended to a graph while its stream is capturing. A graph runs in that order. */
#include "tests/runtime/mock_cuda.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 801, UNJOINED = 904, MOST_WORDS = 64, MOST_WORKS = 32, MOST_GUESTS = 8, HISTORY = 64 };

typedef struct Graph Graph;
typedef struct Stream Stream;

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
    bool is_body;
    Stream *guests[MOST_GUESTS]; /* that events have drawn into its capture */
    int guest_count;
};

/* Also an event, which remembers the capture that it was recorded in. */
struct Stream {
    Graph *capture;
    uint64_t seen; /* bit n: it follows the launch n + 1 before number `time` */
    int64_t time;
};

MockCuda mock_cuda = {.capability = 90};
static int context_depth;
static Stream default_stream;
static int open_captures;
static int64_t settled; /* the launches that all later work follows */

#define DECLARE(name, suffix, parameters) int name##suffix parameters;
TG_CUDA_FUNCTIONS(DECLARE)
TG_CUDA_CONDITION_FUNCTIONS(DECLARE)

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "mock: %s needs %s\n", __func__, #condition), abort()))
#define MAY_FAIL()            \
    if (is_refused(__func__)) \
    return TG_CU_OUT_OF_MEMORY
#define IN_CONTEXT()                         \
    REQUIRE(context_depth > 0);              \
    if (mock_cuda.sticky_result)             \
        return (int)mock_cuda.sticky_result; \
    MAY_FAIL()

/* The signatures are the driver's, and a mock needs few of the arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters, readability-identifier-naming, performance-no-int-to-ptr) */

static bool is_refused(const char *function)
{
#define SYMBOL(name, suffix, parameters) #name #suffix,
    static const char *const SYMBOLS[] = {TG_CUDA_FUNCTIONS(SYMBOL) TG_CUDA_CONDITION_FUNCTIONS(SYMBOL)};
    if (!mock_cuda.calls_until_failure)
        return false;
    if (--mock_cuda.calls_until_failure)
        return false;
    for (int i = 0; i < MOCK_FUNCTIONS; i++)
        mock_cuda.failures[i] += strcmp(SYMBOLS[i], function) == 0;
    return true;
}

static int make(void **made, size_t bytes)
{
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

/* With its history brought up to date. */
static Stream *stream_of(TgCuHandle handle)
{
    /* The driver would end every capture of a stream that follows the default one. */
    REQUIRE(handle || open_captures == 0);
    Stream *stream = handle ? handle : &default_stream;
    int64_t missed = mock_cuda.launches - stream->time, open = mock_cuda.launches - settled;
    stream->seen =
        (missed < HISTORY ? stream->seen << missed : 0) | (open < HISTORY ? UINT64_MAX << open : 0);
    stream->time = mock_cuda.launches;
    return stream;
}

static Graph *capture_of(TgCuHandle stream)
{
    return stream_of(stream)->capture;
}

/* Says whether the stream follows every launch so far. */
static bool settle(TgCuHandle stream)
{
    bool is_joined = stream_of(stream)->seen == UINT64_MAX;
    settled = mock_cuda.launches;
    return is_joined;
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
int cuDriverGetVersion(int *version)
{
    MAY_FAIL();
    *version = 12040;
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

/* A test of a whole command describes the GPU as MOCK_GPU=capability,multiprocessors. */
int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    MAY_FAIL();
    char *rest = getenv("MOCK_GPU");
    if (rest)
        mock_cuda.capability = (int32_t)strtol(rest, &rest, 10);
    if (rest && attribute == TG_CU_DEVICE_SM_COUNT) {
        *value = (int)strtol(rest + 1, NULL, 10);
        return 0;
    }
    *value = attribute == TG_CU_DEVICE_MAJOR   ? mock_cuda.capability / 10
             : attribute == TG_CU_DEVICE_MINOR ? mock_cuda.capability % 10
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
    if (*mode == TG_CU_CAPTURE_RELAXED)
        MAY_FAIL();
    *mode = 0;
    return 0;
}

int cuModuleLoadData(TgCuHandle *module, const void *image)
{
    enum { GATHER_WORDS = 5 + 2 * (TG_MAX_RANK + 1), DECIDE_WORDS = 4 };
    bool is_ptx = strncmp(image, ".version", strlen(".version")) == 0;
    IN_CONTEXT();
    int result = is_ptx ? mock_cuda.ptx_result : mock_cuda.cubin_result;
    if (result)
        return result;
    make(module, sizeof(MockCubin));
    *(MockCubin *)*module = !is_ptx                      ? *(const MockCubin *)image
                            : strstr(image, "tg_gather") ? (MockCubin){gather, GATHER_WORDS}
                                                         : (MockCubin){decide, DECIDE_WORDS};
    return 0;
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
int cuFuncGetAttribute(int *value, int attribute, TgCuHandle function)
{
    IN_CONTEXT();
    *value = attribute == TG_CU_FUNCTION_REGISTERS ? 40 : 0;
    return 0;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, TgCuHandle function, int threads,
                                                size_t shared_bytes)
{
    IN_CONTEXT();
    *blocks = 2;
    return 0;
}
int cuFuncSetAttribute(TgCuHandle function, int attribute, int value)
{
    IN_CONTEXT();
    return 0;
}
int cuMemAlloc_v2(void **address, size_t bytes)
{
    IN_CONTEXT();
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
    IN_CONTEXT();
    return cuMemAlloc_v2(address, bytes);
}
int cuMemFreeHost(void *address)
{
    return unmake(address);
}

int cuMemcpyHtoDAsync_v2(void *target, const void *source, size_t bytes, TgCuHandle stream)
{
    IN_CONTEXT();
    REQUIRE(!capture_of(stream));
    mock_cuda.host_copies++;
    return submit(stream, (Work){copy_bytes, 1, {(uintptr_t)target, (uintptr_t)source, bytes}, NULL});
}

int cuMemcpyDtoHAsync_v2(void *target, const void *source, size_t bytes, TgCuHandle stream)
{
    IN_CONTEXT();
    return cuMemcpyHtoDAsync_v2(target, source, bytes, stream);
}

int cuMemcpyDtoDAsync_v2(void *target, const void *source, size_t bytes, TgCuHandle stream)
{
    IN_CONTEXT();
    mock_cuda.device_copies++;
    return submit(stream, (Work){copy_bytes, 1, {(uintptr_t)target, (uintptr_t)source, bytes}, NULL});
}

int cuMemsetD8Async(void *target, unsigned char value, size_t bytes, TgCuHandle stream)
{
    IN_CONTEXT();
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
    IN_CONTEXT();
    REQUIRE(launch->grid[0] > 0 && launch->block[0] > 0);
    Work work = {.function = kernel->function, .blocks = launch->grid[0]};
    for (int i = 0; i < kernel->parameters; i++) {
        bool is_axis = kernel->function == gather && i >= GATHER_AXES_AT;
        work.words[i] = is_axis ? ((uint64_t *)parameters[GATHER_AXES_AT])[i - GATHER_AXES_AT]
                                : *(uint64_t *)parameters[i];
    }
    Stream *stream = stream_of(launch->stream);
    mock_cuda.overlaps += __builtin_popcountll(~stream->seen);
    stream->seen = stream->seen << 1 | 1;
    stream->time = ++mock_cuda.launches;
    for (unsigned i = 0; i < launch->attribute_count; i++)
        mock_cuda.pdl_launches += launch->attributes[i].id == TG_CU_LAUNCH_PDL;
    return submit(launch->stream, work);
}

int cuStreamCreate(TgCuHandle *stream, unsigned flags)
{
    IN_CONTEXT();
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
    REQUIRE(!capture_of(stream) && (open_captures || settle(stream)));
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
    IN_CONTEXT();
    REQUIRE(stream && !capture_of(stream));
    settle(stream);
    open_captures++;
    return make((void **)&((Stream *)stream)->capture, sizeof(Graph));
}

int cuStreamEndCapture(TgCuHandle stream, TgCuHandle *graph)
{
    Graph *captured = capture_of(stream);
    REQUIRE(captured);
    stream_of(stream)->capture = NULL;
    open_captures -= !captured->is_body;
    while (captured->guest_count)
        captured->guests[--captured->guest_count]->capture = NULL;
    int result = !settle(stream) ? UNJOINED : is_refused(__func__) ? TG_CU_OUT_OF_MEMORY : 0;
    if (result && !captured->is_body)
        cuGraphDestroy(captured);
    *graph = result ? NULL : captured;
    return result;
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
    REQUIRE(graph);
    if (graph->references--)
        return 0;
    for (int i = 0; i < graph->count; i++)
        if (graph->works[i].body)
            cuGraphDestroy(graph->works[i].body);
    if (graph->unattached)
        cuGraphDestroy(graph->unattached);
    return unmake(graph);
}

int cuGraphExecDestroy(TgCuHandle executable)
{
    return cuGraphDestroy(executable);
}
int cuEventCreate(TgCuHandle *event, unsigned flags)
{
    IN_CONTEXT();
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

int cuEventRecord(TgCuHandle event, TgCuHandle stream)
{
    IN_CONTEXT();
    *(Stream *)event = *stream_of(stream);
    return 0;
}

int cuEventQuery(TgCuHandle event)
{
    IN_CONTEXT();
    REQUIRE(event && !capture_of(event));
    return 0;
}

/* Waiting for a captured event draws a stream into that capture, until it ends. */
int cuStreamWaitEvent(TgCuHandle handle, TgCuHandle event, unsigned flags)
{
    IN_CONTEXT();
    REQUIRE(event);
    Stream *stream = stream_of(handle);
    Graph *graph = capture_of(event);
    stream->seen |= stream_of(event)->seen;
    if (graph && !stream->capture) {
        REQUIRE(handle && graph->guest_count < MOST_GUESTS);
        stream->capture = graph;
        graph->guests[graph->guest_count++] = stream;
    }
    REQUIRE(stream->capture == graph);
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
    ((Graph *)graph)->is_body = true;
    stream_of(stream)->capture = graph;
    settle(stream);
    return 0;
}

int cuGraphConditionalHandleCreate(uint64_t *condition, TgCuHandle graph, TgCuHandle context, unsigned value,
                                   unsigned flags)
{
    IN_CONTEXT();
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
