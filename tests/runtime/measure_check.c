/* Runs a call that measures a dim through the mock driver. Its later kernels have a block, and an element of
 * a temporary, for each of the MOST - n items that the measure leaves. Two of them are the body of a choice.
 */
#include "tests/runtime/fixture.h"
#include "tests/runtime/mock_cuda.h"

#include <dlfcn.h>

enum { GIVEN, COUNT, REST, TOTAL, FLAG, BUFFERS, MOST = 1000, REPEATS = 3 };

static void begin(const uint64_t *arguments, int64_t block)
{
    (void)block;
    *(int64_t *)argument(arguments, COUNT) = *(const int64_t *)argument(arguments, GIVEN);
    *(int64_t *)argument(arguments, TOTAL) = 0;
    *(bool *)argument(arguments, FLAG) = true;
}

static void count_block(const uint64_t *arguments, int64_t block)
{
    ((int64_t *)argument(arguments, REST))[block] = 1;
    *(int64_t *)argument(arguments, TOTAL) += 1;
}

static const TgProgram *make_program(Fixture *fixture)
{
    TgSizeRef one = fixture_constant(fixture, 1), minus_one = fixture_constant(fixture, -1);
    TgSizeRef most = fixture_constant(fixture, MOST), n = fixture_dim(fixture, "n", 0, MOST);
    TgSizeRef negated = fixture_size(fixture, (TgSize){.op = TG_SIZE_MUL, .a = n, .b = minus_one});
    TgSizeRef rest = fixture_size(fixture, (TgSize){.op = TG_SIZE_ADD, .a = most, .b = negated});
    fixture_buffer(fixture, TG_BUFFER_INPUT, "given", TG_DTYPE_I64, one);
    fixture_buffer(fixture, TG_BUFFER_TEMPORARY, "count", TG_DTYPE_I64, one);
    fixture_buffer(fixture, TG_BUFFER_TEMPORARY, "rest", TG_DTYPE_I64, rest);
    fixture_buffer(fixture, TG_BUFFER_OUTPUT, "total", TG_DTYPE_I64, one);
    fixture_buffer(fixture, TG_BUFFER_TEMPORARY, "flag", TG_DTYPE_BOOL, one);
    TgSizeRef dependents[] = {n, negated, rest};
    fixture->dims[0].is_measured = true;
    fixture->dims[0].dependents = fixture_put(fixture, dependents, COUNT_OF(dependents), sizeof *dependents);
    TgArgument arguments[BUFFERS] = {reads(GIVEN), writes(COUNT), writes(REST), writes(TOTAL), writes(FLAG)};
    TgKernel kernel = {.threads = 1};
    fixture_step(fixture, "begin", kernel, begin, one, arguments, BUFFERS);
    TgSpan count = fixture_put(fixture, &arguments[COUNT], 1, sizeof *arguments);
    fixture->steps[fixture->step_count++] = (TgStep){.kind = TG_STEP_MEASURE, .arguments = count};
    fixture_step(fixture, "count_block", kernel, count_block, rest, arguments, BUFFERS);
    TgSpan flag = fixture_put(fixture, &arguments[FLAG], 1, sizeof *arguments);
    fixture->steps[fixture->step_count++] = (TgStep){.kind = TG_STEP_IF, .length = 2, .arguments = flag};
    for (int i = 0; i < 2; i++)
        fixture_step(fixture, "count_block", kernel, count_block, rest, arguments, BUFFERS);
    return fixture_finish(fixture, TG_TARGET_CUDA, "sm_90a");
}

/* The mock's memory is the host's. */
static DLTensor on_gpu(int64_t *data, int64_t *length)
{
    DLTensor tensor = host_vector(data, TG_DTYPE_I64, length);
    tensor.device.device_type = kDLCUDA;
    return tensor;
}

static void check_capture_is_refused(MockCuda *mock, TgContext *context, DLTensor input, DLTensor output)
{
    TgCudaDriver driver;
    TgCuHandle stream, graph, current = mock;
    TgError error;
    CHECK(tg_cuda_driver_open(&driver, NULL) == TG_OK);
    driver.cuCtxPushCurrent(current);
    driver.cuStreamCreate(&stream, 0);
    driver.cuStreamBeginCapture(stream, 0);
    CHECK(tg_run(context, 0, &input, 1, &output, 1, stream, &error) == TG_ERROR_DEVICE);
    CHECK(strstr(error.message, "a size that depends on data"));
    driver.cuStreamEndCapture(stream, &graph);
    driver.cuGraphDestroy(graph);
    driver.cuStreamDestroy(stream);
    driver.cuCtxPopCurrent(&current);
    tg_cuda_driver_close(&driver);
}

int main(void)
{
    static const int64_t SIZES[] = {MOST, 3, 0, 700};
    static Fixture fixture;
    static _Alignas(16) int64_t given, total;
    MockCuda *mock = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "mock_cuda");
    TgModel *model;
    TgContext *context;
    CHECK(mock && tg_model_load(make_program(&fixture), 0, NULL, &model, NULL) == TG_OK);
    CHECK(tg_context_create(model, &context, NULL) == TG_OK);
    int64_t one = 1, bytes;
    DLTensor input = on_gpu(&given, &one), output = on_gpu(&total, &one);
    CHECK(tg_workspace_size(context, 0, &input, 1, &bytes, NULL) == TG_OK);
    CHECK(bytes > MOST * (int64_t)sizeof(int64_t));
    for (int i = 0; i < REPEATS * COUNT_OF(SIZES); i++) {
        given = SIZES[i / REPEATS];
        CHECK(tg_run(context, 0, &input, 1, &output, 1, NULL, NULL) == TG_OK);
        CHECK(tg_wait(context, NULL, NULL) == TG_OK && total == 3 * (MOST - given));
    }
    CHECK(mock->graph_launches == (REPEATS - 1) * COUNT_OF(SIZES));
    check_capture_is_refused(mock, context, input, output);
    tg_context_free(context);
    tg_model_free(model);
    CHECK(mock->live == 0);
    return 0;
}
