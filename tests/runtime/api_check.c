/* api_check SCENARIO cpu|cuda CHECKPOINT: tests the C interface. `cuda` needs the mock driver on the library
 * path. The checkpoint holds the sample's weight, which is 3. */
#include "runtime/model/model.h"
#include "tests/runtime/allocations.h"
#include "tests/runtime/mock_cuda.h"
#include "tests/runtime/sample.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#define TRY(call)                \
    do {                         \
        TgStatus tried = (call); \
        if (tried != TG_OK)      \
            return tried;        \
    } while (0)

enum { WEIGHT = 3, THREADS = 4, MANY_CALLS = 10000 };

typedef struct {
    TgTarget target;
    const char *checkpoint;
    Fixture fixtures[2]; /* without and with control flow */
    MockCuda *mock;      /* unused counts on the CPU */
} Setting;

/* The mock's memory is the host's, so these arrays serve as either. */
typedef struct {
    const Setting *setting;
    TgModel *model;
    TgContext *context;
    TgError error;
    _Alignas(16) float x[2 * MOST_ELEMENTS], y[MOST_ELEMENTS];
    _Alignas(16) int64_t rounds;
    void *stream;
    bool is_on_host;
    int64_t stride;
} User;

static TgStatus start(User *user, const Setting *setting, bool has_control)
{
    *user = (User){.setting = setting, .stride = 1};
    for (int i = 0; i < COUNT_OF(user->x); i++)
        user->x[i] = (float)i;
    TRY(tg_model_load(&setting->fixtures[has_control].program, 0, setting->checkpoint, &user->model,
                      &user->error));
    return tg_context_create(user->model, &user->context, &user->error);
}

static void stop(User *user)
{
    tg_context_free(user->context);
    tg_model_free(user->model);
}

static DLTensor vector(const User *user, void *data, TgDType dtype, int64_t *length)
{
    DLTensor tensor = host_vector(data, dtype, length);
    tensor.device.device_type =
        user->setting->target == TG_TARGET_CUDA && !user->is_on_host ? kDLCUDA : kDLCPU;
    return tensor;
}

static TgStatus enqueue(User *user, int64_t length, int64_t rounds)
{
    int64_t one = 1;
    user->rounds = rounds;
    DLTensor inputs[] = {vector(user, user->x, TG_DTYPE_F32, &length),
                         vector(user, &user->rounds, TG_DTYPE_I64, &one)};
    DLTensor output = vector(user, user->y, TG_DTYPE_F32, &length);
    inputs[0].strides = &user->stride;
    memset(user->y, 0, sizeof *user->y * (size_t)(length < MOST_ELEMENTS ? length : 0));
    return tg_run(user->context, 0, inputs, 2, &output, 1, user->stream, &user->error);
}

static void check_result(const User *user, int64_t length, int64_t rounds)
{
    for (int64_t i = 0; i < length; i++)
        CHECK(user->y[i] == sample_result(user->x[i * user->stride], WEIGHT, rounds));
}

static TgStatus call(User *user, int64_t length, int64_t rounds)
{
    TRY(enqueue(user, length, rounds));
    TRY(tg_wait(user->context, user->stream, &user->error));
    check_result(user, length, rounds);
    return TG_OK;
}

static int64_t calls_made(User *user)
{
    int64_t calls = -1, one = 1;
    DLTensor target = host_vector(&calls, TG_DTYPE_I64, &one);
    CHECK(tg_state_read(user->context, "calls", &target, NULL, NULL) == TG_OK);
    return calls;
}

/* Rising sizes, replays, strided inputs, host tensors and a copy of the state, with and without control flow.
 */
static TgStatus tour(User *user, const Setting *setting, bool has_control)
{
    TRY(start(user, setting, has_control));
    for (int i = 0; i < 8; i++) {
        user->stride = i < 5 ? 1 : 2;
        user->is_on_host = i == 7;
        TRY(call(user, i == 0 ? 0 : i < 4 ? 5 : 1000, has_control ? i : 0));
    }
    int64_t one = 1;
    DLTensor count = vector(user, &user->rounds, TG_DTYPE_I64, &one);
    count.device.device_type = tg_device_type(&setting->fixtures[0].program);
    return tg_state_read(user->context, "calls", &count, NULL, &user->error);
}

static void test_calls(Setting *setting, User *user)
{
    for (int i = 0; i < 3; i++) {
        setting->mock->lacks_conditions = i == 2;
        CHECK(tour(user, setting, i > 0) == TG_OK);
        CHECK(calls_made(user) == 8);
        int64_t one = 1, calls = 100;
        DLTensor source = host_vector(&calls, TG_DTYPE_I64, &one);
        CHECK(tg_state_write(user->context, "calls", &source, NULL, NULL) == TG_OK);
        CHECK(call(user, 5, 0) == TG_OK && calls_made(user) == 101);
        stop(user);
    }
}

static void test_faults(Setting *setting, User *user)
{
    CHECK(start(user, setting, true) == TG_OK);
    CHECK(call(user, 5, INT64_MAX) == TG_ERROR_FAULT);
    CHECK(strstr(user->error.message,
                 "sample.tg:3:5: index 9223372036854775807 is out of range for an axis of size 9"));
    CHECK(call(user, 5, 3) == TG_OK);
    CHECK(call(user, MOST_ELEMENTS + 1, 0) == TG_ERROR_ARGUMENT &&
          strstr(user->error.message, "outside its range 0..4096"));
    int64_t five = 5, one = 1;
    DLTensor inputs[] = {vector(user, user->x, TG_DTYPE_F32, &five),
                         vector(user, &user->rounds, TG_DTYPE_I64, &one)};
    CHECK(tg_run(user->context, 0, inputs, 2, inputs, 1, NULL, &user->error) == TG_ERROR_ARGUMENT);
    CHECK(strstr(user->error.message, "input 'x' shares memory with output 'y'"));
    CHECK(tg_run(user->context, 0, inputs, 1, inputs, 1, NULL, NULL) == TG_ERROR_ARGUMENT);
    CHECK(tg_run(user->context, 1, inputs, 2, inputs, 1, NULL, NULL) == TG_ERROR_ARGUMENT);
    CHECK(calls_made(user) == 2);
    stop(user);
}

/* In the steady state a call allocates nothing, copies nothing, waits for nothing and is one launch of a
 * graph. */
static void test_steady(Setting *setting, User *user)
{
    for (int has_control = 0; has_control < 2; has_control++) {
        CHECK(start(user, setting, has_control) == TG_OK);
        CHECK(call(user, 7, 0) == TG_OK && call(user, 7, 0) == TG_OK);
        MockCuda expected = *setting->mock;
        long made = allocations.made;
        for (int i = 0; i < MANY_CALLS; i++)
            CHECK(enqueue(user, 7, has_control * 3) == TG_OK);
        check_result(user, 7, has_control * 3);
        expected.graph_launches += setting->target == TG_TARGET_CUDA ? MANY_CALLS : 0;
        CHECK(allocations.made == made && memcmp(&expected, setting->mock, sizeof expected) == 0);
        CHECK(setting->target != TG_TARGET_CUDA || expected.pdl_launches > 0);
        for (int i = 0; i < 500; i++)
            CHECK(call(user, 1000 - i / 2, 0) == TG_OK);
        long live = allocations.live + setting->mock->live;
        for (int i = 0; i < 500; i++)
            CHECK(call(user, 500 - i / 2, 0) == TG_OK);
        CHECK(allocations.live + setting->mock->live == live);
        stop(user);
    }
}

static void *work(void *argument)
{
    for (int i = 0; i < 200; i++)
        CHECK(call(argument, 900 + i, i % MOST_ROUNDS) == TG_OK);
    CHECK(calls_made(argument) == 200);
    return NULL;
}

/* Two models, with two threads on each. */
static void test_threads(Setting *setting, User *users)
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i += 2) {
        CHECK(start(&users[i], setting, true) == TG_OK);
        users[i + 1] = users[i];
        CHECK(tg_context_create(users[i].model, &users[i + 1].context, NULL) == TG_OK);
    }
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, work, &users[i]) == 0);
    for (int i = THREADS - 1; i >= 0; i--) {
        pthread_join(threads[i], NULL);
        users[i].model = i % 2 ? NULL : users[i].model;
        stop(&users[i]);
    }
}

/* The first call of a context is captured, and a larger one then replaces the workspace that the graph uses.
 */
static void test_capture(Setting *setting, User *user)
{
    TgCudaDriver driver;
    TgCuHandle graph, context = setting->mock;
    CHECK(tg_cuda_driver_open(&driver, NULL) == TG_OK && start(user, setting, true) == TG_OK);
    driver.cuCtxPushCurrent(context);
    driver.cuStreamCreate(&user->stream, 0);
    driver.cuStreamBeginCapture(user->stream, 0);
    CHECK(enqueue(user, 5, 3) == TG_OK && user->y[1] == 0);
    user->is_on_host = true;
    CHECK(enqueue(user, 5, 3) == TG_ERROR_DEVICE &&
          strstr(user->error.message, "while the stream is capturing"));
    driver.cuStreamEndCapture(user->stream, &graph);
    CHECK(call(user, 2000, 1) == TG_OK);
    user->rounds = 4;
    driver.cuGraphLaunch(graph, user->stream);
    check_result(user, 5, 4);
    driver.cuGraphDestroy(graph);
    driver.cuStreamDestroy(user->stream);
    driver.cuCtxPopCurrent(&context);
    stop(user);
    tg_cuda_driver_close(&driver);
}

/* A model is made while a stream captures, and two captured calls then share nothing that they write. */
static void test_bound_workspace(Setting *setting, User *user)
{
    enum { LENGTH = 100, BYTES = 1024 };
    static _Alignas(256) char workspaces[2][BYTES];
    static const char UNTOUCHED[BYTES];
    TgCudaDriver driver;
    TgCuHandle graphs[2], stream, context = setting->mock;
    CHECK(tg_cuda_driver_open(&driver, NULL) == TG_OK);
    driver.cuCtxPushCurrent(context);
    driver.cuStreamCreate(&stream, 0);
    for (int i = 0; i < 2; i++) {
        driver.cuStreamBeginCapture(stream, 0);
        CHECK(i > 0 || start(user, setting, false) == TG_OK);
        user->stream = stream;
        int64_t length = LENGTH, one = 1, bytes;
        DLTensor inputs[] = {vector(user, NULL, TG_DTYPE_F32, &length),
                             vector(user, NULL, TG_DTYPE_I64, &one)};
        CHECK(tg_workspace_size(user->context, 0, inputs, 2, &bytes, NULL) == TG_OK && bytes <= BYTES);
        CHECK(tg_workspace_size(user->context, 0, inputs, 1, &length, NULL) == TG_ERROR_ARGUMENT);
        CHECK(tg_workspace_bind(user->context, workspaces[i] + 16, bytes, NULL) == TG_ERROR_ARGUMENT);
        CHECK(tg_workspace_bind(user->context, workspaces[i], bytes - 1, NULL) == TG_OK);
        CHECK(enqueue(user, LENGTH, 0) == TG_ERROR_MEMORY &&
              strstr(user->error.message, "needs a workspace"));
        CHECK(tg_workspace_bind(user->context, workspaces[i], bytes, NULL) == TG_OK);
        CHECK(enqueue(user, LENGTH, 0) == TG_OK);
        driver.cuStreamEndCapture(stream, &graphs[i]);
    }
    const void *counters[2];
    for (int i = 0; i < 2; i++) {
        CHECK(memcmp(workspaces[i], UNTOUCHED, BYTES) == 0);
        driver.cuGraphLaunch(graphs[i], stream);
        check_result(user, LENGTH, 0);
        CHECK(memcmp(workspaces[i], UNTOUCHED, BYTES) != 0);
        counters[i] = sample_counters;
        driver.cuGraphDestroy(graphs[i]);
    }
    CHECK(call(user, LENGTH, 0) == TG_OK);
    CHECK(counters[0] != counters[1] && sample_counters != counters[0] && sample_counters != counters[1]);
    driver.cuStreamDestroy(stream);
    driver.cuCtxPopCurrent(&context);
    stop(user);
    tg_cuda_driver_close(&driver);
}

/* In a graph and launched directly, only the sample's two pairs overlap. */
static void test_streams(Setting *setting, User *user)
{
    enum { ROUNDS = 3 };
    MockCuda *mock = setting->mock;
    for (int is_direct = 0; is_direct < 2; is_direct++) {
        setenv("TG_GRAPHS", is_direct ? "0" : "2", true);
        CHECK(start(user, setting, true) == TG_OK && call(user, 1, 0) == TG_OK);
        mock->overlaps = 0;
        CHECK(call(user, 5, ROUNDS) == TG_OK);
        CHECK(mock->overlaps == 1 + (is_direct ? ROUNDS : 1));
        stop(user);
    }
}

static void print_refusal(Setting *setting, User *user, const char *arch)
{
    setting->fixtures[0].image.arch = fixture_string(&setting->fixtures[0], arch);
    CHECK(start(user, setting, false) == TG_ERROR_DEVICE);
    puts(user->error.message);
}

static void test_arch(Setting *setting, User *user)
{
    static const struct {
        const char *arch;
        int capability, cubin_result, ptx_result;
    } GPUS[] = {{"sm_90a", 80, 0, 0},
                {"sm_90a", 90, TG_CU_INVALID_IMAGE, 0},
                {"sm_86", 80, 0, TG_CU_INVALID_PTX},
                {"sm_80", 75, 0, TG_CU_INVALID_PTX},
                {"sm_80", 120, 0, TG_CU_JIT_DISABLED},
                {"sm_80", 120, 0, TG_CU_UNSUPPORTED_PTX_VERSION}};
    if (setting->target == TG_TARGET_CPU) {
        print_refusal(setting, user, "x86-64-v9");
        return;
    }
    Fixture *fixture = &setting->fixtures[0];
    TgKernel *first = (TgKernel *)(fixture->bytes + fixture->image.kernels.offset);
    TgSpan ptx = fixture_put(fixture, ".version", sizeof ".version", 1);
    for (int i = 0; i < COUNT_OF(GPUS); i++) {
        setting->mock->capability = GPUS[i].capability;
        setting->mock->cubin_result = GPUS[i].cubin_result;
        setting->mock->ptx_result = GPUS[i].ptx_result;
        first->ptx = GPUS[i].ptx_result ? ptx : (TgSpan){0};
        print_refusal(setting, user, GPUS[i].arch);
    }
}

/* The second variant is the sample with control flow, so a result of several rounds shows that it ran. */
static void test_variants(Setting *setting, User *user)
{
    Fixture *best = &setting->fixtures[0], *other = &setting->fixtures[1];
    best->program.next = &other->program;
    other->image.arch = fixture_string(other, "sm_80");
    for (int is_older = 0; is_older < 2; is_older++) {
        setting->mock->capability = is_older ? 86 : 90;
        CHECK(start(user, setting, false) == TG_OK &&
              user->model->image == &setting->fixtures[is_older].image);
        CHECK(call(user, 5, is_older ? 3 : 0) == TG_OK);
        stop(user);
    }
    setting->mock->capability = 80;
    other->image.arch = fixture_string(other, "sm_86");
    print_refusal(setting, user, "sm_90a");
}

/* Once a kernel has crashed, every call says what to do, and everything is still given back. */
static void test_sticky(Setting *setting, User *user)
{
    CHECK(tour(user, setting, true) == TG_OK);
#define NUMBER(name, number) number,
    static const int STICKY[] = {TG_CUDA_STICKY_ERRORS(NUMBER)};
    setting->mock->sticky_result = TG_CU_INVALID_SOURCE;
    CHECK(call(user, 5, 1) == TG_ERROR_DEVICE && !strstr(user->error.message, "must be restarted"));
    for (int i = 0; i < COUNT_OF(STICKY); i++) {
        setting->mock->sticky_result = STICKY[i];
        CHECK(call(user, 5, 1) == TG_ERROR_DEVICE && strstr(user->error.message, "must be restarted"));
    }
    CHECK(tg_wait(user->context, NULL, &user->error) == TG_ERROR_DEVICE);
    stop(user);
}

/* Those that release something or describe an error, and those that only ranks, profiles and hand-written
 * kernels call. */
static bool is_spared(int function)
{
    static const int SPARED[] = {MOCK_cuDevicePrimaryCtxRelease,
                                 MOCK_cuCtxPopCurrent,
                                 MOCK_cuModuleUnload,
                                 MOCK_cuMemFree,
                                 MOCK_cuMemFreeHost,
                                 MOCK_cuStreamDestroy,
                                 MOCK_cuGraphDestroy,
                                 MOCK_cuGraphExecDestroy,
                                 MOCK_cuEventDestroy,
                                 MOCK_cuGetErrorName,
                                 MOCK_cuGetErrorString,
                                 MOCK_cuDriverGetVersion,
                                 MOCK_cuStreamQuery,
                                 MOCK_cuEventQuery,
                                 MOCK_cuEventElapsedTime,
                                 MOCK_cuFuncGetAttribute,
                                 MOCK_cuOccupancyMaxActiveBlocksPerMultiprocessor};
    for (int i = 0; i < COUNT_OF(SPARED); i++)
        if (SPARED[i] == function)
            return true;
    return false;
}

/* Fails each allocation in turn, then each call of the driver. Freeing is left out: it can report nothing. */
static void test_failures(Setting *setting, User *user)
{
    for (int i = 0; i < (setting->target == TG_TARGET_CUDA ? 4 : 2); i++) {
        int64_t *countdown = i < 2 ? &allocations.until_failure : &setting->mock->calls_until_failure;
        int failures = 0;
        for (int64_t n = 1, left = 0; left == 0; n++) {
            *countdown = n;
            TgStatus status = tour(user, setting, i % 2);
            left = *countdown;
            *countdown = 0;
            CHECK(status == TG_OK || (status == TG_ERROR_MEMORY && user->error.message[0] && left == 0));
            failures += status != TG_OK;
            if (status != TG_OK && user->context)
                CHECK(call(user, 9, 0) == TG_OK);
            stop(user);
            CHECK(allocations.live == 0 && setting->mock->live == 0);
        }
        CHECK(failures > 20);
    }
    for (int i = 0; i < MOCK_FUNCTIONS && setting->target == TG_TARGET_CUDA; i++)
        CHECK(setting->mock->failures[i] > 0 || is_spared(i));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(Setting *setting, User *users);
    } SCENARIOS[] = {{"calls", test_calls},       {"faults", test_faults},
                     {"steady", test_steady},     {"threads", test_threads},
                     {"capture", test_capture},   {"arch", test_arch},
                     {"failures", test_failures}, {"streams", test_streams},
                     {"sticky", test_sticky},     {"workspace", test_bound_workspace},
                     {"variants", test_variants}};
    static Setting setting;
    static User users[THREADS];
    static MockCuda unused;
    CHECK(argc == 4);
    bool is_cuda = strcmp(argv[2], "cuda") == 0;
    setting.target = is_cuda ? TG_TARGET_CUDA : TG_TARGET_CPU;
    setting.checkpoint = argv[3];
    setting.mock = is_cuda ? dlsym(dlopen("libcuda.so.1", RTLD_NOW), "mock_cuda") : &unused;
    CHECK(setting.mock);
    for (int has_control = 0; has_control < 2; has_control++)
        sample_program(&setting.fixtures[has_control], setting.target, is_cuda ? "sm_90a" : "x86-64",
                       has_control);
    int chosen = 0;
    while (strcmp(SCENARIOS[chosen].name, argv[1]) != 0)
        CHECK(++chosen < COUNT_OF(SCENARIOS));
    SCENARIOS[chosen].run(&setting, users);
    CHECK(allocations.live == 0 && setting.mock->live == 0);
    return 0;
}
