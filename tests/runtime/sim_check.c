/* sim_check CASE [FLAW]: simulates one kernel, and prints "right", "wrong" or the fault that was reported. */
#include "tests/runtime/sim_check.h"

#include "runtime/base/mix.h"
#include "runtime/base/narrow.h"

enum { BOX_ROWS = 64, CHUNK_BYTES = 16 };

typedef struct {
    Fixture fixture;
    _Alignas(CHUNK_BYTES) float x[ELEMENTS], y[ELEMENTS];
    _Alignas(CHUNK_BYTES) uint16_t half[ELEMENTS];
} Check;

static const SimCase *find_case(const char *name)
{
    const SimCase *const lists[] = {THREAD_CASES, TILE_CASES};
    for (int i = 0; i < COUNT_OF(lists); i++)
        for (const SimCase *each = lists[i]; each->name; each++)
            if (strcmp(each->name, name) == 0)
                return each;
    return NULL;
}

static TgArgument add_map(Fixture *fixture, int buffer, int columns, int swizzle_bytes, int padding)
{
    TgTensorMap *map = &fixture->maps[fixture->map_count];
    *map = (TgTensorMap){.buffer = buffer,
                         .dtype = fixture->buffers[buffer].dtype,
                         .rank = 2,
                         .swizzle_bytes = swizzle_bytes,
                         .box = {columns, BOX_ROWS}};
    map->offset_bytes = fixture_constant(fixture, 0);
    map->sizes[0] = map->sizes[1] = fixture_constant(fixture, SIDE);
    map->stride_bytes[1] = fixture_constant(fixture, SIDE * tg_element(map->dtype)->bytes + padding);
    return (TgArgument){TG_ARGUMENT_TENSOR_MAP, fixture->map_count++, .is_written = false};
}

static SimCase plant_in_launch(SimCase chosen, const char *flaw)
{
    chosen.kernel.threads *= strcmp(flaw, "many-threads") == 0 ? 8 : 1;
    chosen.kernel.shared_bytes += strcmp(flaw, "much-shared") == 0 ? (227 << 10) + 1 : 0;
    chosen.kernel.cluster *= strcmp(flaw, "large-cluster") == 0 ? 16 : 1;
    chosen.blocks += strcmp(flaw, "many-blocks") == 0 ? INT32_MAX : strcmp(flaw, "odd-blocks") == 0;
    return chosen;
}

static const TgProgram *build(Fixture *fixture, SimCase chosen, const char *flaw)
{
    TgSizeRef elements = fixture_constant(fixture, ELEMENTS);
    int x = fixture_buffer(fixture, TG_BUFFER_INPUT, "x", TG_DTYPE_F32, elements);
    int half = fixture_buffer(fixture, TG_BUFFER_INPUT, "half", TG_DTYPE_BF16, elements);
    int y = fixture_buffer(fixture, TG_BUFFER_OUTPUT, "y", TG_DTYPE_F32, elements);
    int counters = fixture_buffer(fixture, TG_BUFFER_COUNTERS, "counters", TG_DTYPE_F32, elements);
    TgArgument arguments[] = {
        reads(x),
        reads(half),
        writes(y),
        writes(counters),
        {TG_ARGUMENT_SIZE, fixture_constant(fixture, (intptr_t)flaw), .is_written = false},
        {0}};
    int padding = strcmp(flaw, "map-stride") == 0 ? 2 : strcmp(flaw, "map-range") == 0 ? CHUNK_BYTES : 0;
    arguments[ARGUMENT_HALF_MAP] =
        add_map(fixture, half, (chosen.swizzle_bytes ? chosen.swizzle_bytes : CHUNK_BYTES) / 2,
                chosen.swizzle_bytes, padding);
    fixture_step(fixture, chosen.name, chosen.kernel, chosen.function,
                 fixture_constant(fixture, chosen.blocks), arguments, COUNT_OF(arguments));
    return fixture_finish(fixture, TG_TARGET_CUDA_SIM, strcmp(flaw, "ampere") == 0 ? "sm_80" : "sm_90a");
}

static TgStatus run(Check *check, const TgProgram *program, TgError *error)
{
    TgModel *model;
    TgContext *context;
    CHECK(tg_model_load(program, 0, NULL, &model, error) == TG_OK);
    CHECK(tg_context_create(model, &context, error) == TG_OK);
    int64_t length = ELEMENTS;
    DLTensor inputs[] = {host_vector(check->x, TG_DTYPE_F32, &length),
                         host_vector(check->half, TG_DTYPE_BF16, &length)};
    DLTensor output = host_vector(check->y, TG_DTYPE_F32, &length);
    TgStatus status = tg_run(context, 0, inputs, COUNT_OF(inputs), &output, 1, NULL, error);
    tg_context_free(context);
    tg_model_free(model);
    return status;
}

int main(int argc, char **argv)
{
    const SimCase *chosen = argc > 1 ? find_case(argv[1]) : NULL;
    const char *flaw = argc > 2 ? argv[2] : "";
    Check *check = calloc(1, sizeof *check);
    CHECK(chosen && check);
    /* Small whole numbers make every sum exact in any order. */
    for (int i = 0; i < ELEMENTS; i++) {
        check->x[i] = (float)(tg_mix(1, (uint64_t)i) % 17) - 8;
        check->half[i] = tg_narrow_bf16(check->x[i]);
    }
    TgError error;
    TgStatus status = run(check, build(&check->fixture, plant_in_launch(*chosen, flaw), flaw), &error);
    CHECK(status == TG_OK || status == TG_ERROR_FAULT);
    int wrong = 0;
    for (int i = 0; i < ELEMENTS && status == TG_OK; i++)
        wrong += check->y[i] != chosen->expected(check->x, i);
    if (wrong)
        printf("wrong in %d elements\n", wrong);
    else
        puts(status == TG_OK ? "right" : error.message);
    free(check);
    return 0;
}
