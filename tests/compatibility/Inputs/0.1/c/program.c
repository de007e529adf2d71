/* Uses every name of the C interface. With -DFROZEN it declares them itself, as a binary of this release has
 * them built in. */
#include <assert.h>
#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef FROZEN
#include "frozen.h"
#else
#include "libmodel.h"
#endif

static DLTensor host(void *data, uint8_t code, uint8_t bits, int ndim, int64_t *shape)
{
    return (DLTensor){data, {kDLCPU, 0}, ndim, {code, bits, 1}, shape, NULL, 0};
}

static void describe(const TgProgram *program, const DLTensor *input)
{
    TgTensorInfo info;
    assert(tg_device_type(program) == kDLCPU);
    assert(tg_entry_find(program, "pick") == 1 && tg_entry_find(program, "none") == -1);
    assert(strcmp(tg_entry_name(program, 0), "add") == 0 && !tg_entry_name(program, 2));
    const TgRole roles[] = {TG_INPUT, TG_OUTPUT, TG_WEIGHT, TG_STATE};
    const char *names[] = {"x", "scaled", "scale", "total"};
    for (int i = 0; i < 4; i++) {
        assert(tg_tensor_count(program, 0, roles[i]) == 1);
        assert(tg_tensor_info(program, 0, roles[i], 0, &info, NULL) == TG_OK);
        assert(strcmp(info.name, names[i]) == 0);
    }
    assert(tg_tensor_info(program, 0, TG_INPUT, 0, &info, NULL) == TG_OK);
    assert(strcmp(info.type, "f32[N, 2]") == 0 && info.ndim == 2 && info.shape[0] == -1);
    assert(tg_output_info(program, 0, input, 1, &info, 1, NULL) == TG_OK);
    assert(info.dtype.code == kDLFloat && info.dtype.bits == 32 && info.shape[0] == 3 && info.shape[1] == 2);
}

static void call(TgContext *context, const DLTensor *input)
{
    TgError error;
    _Alignas(16) float total[2] = {10, 20};
    float scaled[6], copy[2];
    int64_t two = 2;
    DLTensor output = host(scaled, kDLFloat, 32, 2, input->shape);
    DLTensor bound = host(total, kDLFloat, 32, 1, &two), copied = host(copy, kDLFloat, 32, 1, &two);
    assert(tg_state_write(context, "total", &bound, NULL, &error) == TG_OK);
    assert(tg_run(context, 0, input, 1, &output, 1, NULL, &error) == TG_OK);
    assert(tg_wait(context, NULL, &error) == TG_OK && scaled[5] == 3);
    assert(tg_state_read(context, "total", &copied, NULL, &error) == TG_OK && copy[0] == 19 && copy[1] == 32);
    assert(tg_state_bind(context, "total", &bound, &error) == TG_OK);
    assert(tg_run(context, 0, input, 1, &output, 1, NULL, &error) == TG_OK && total[1] == 32);

    DLTensor at = host(&two, kDLInt, 64, 0, NULL), value = host(copy, kDLFloat, 32, 0, NULL);
    assert(tg_run(context, 1, &at, 1, &value, 1, NULL, &error) == TG_ERROR_FAULT);
    assert(strstr(error.message, "model.tg:11"));
    assert(tg_run(context, 1, input, 1, &value, 1, NULL, &error) == TG_ERROR_ARGUMENT);
}

int main(void)
{
    static_assert(sizeof(TgError) == TG_MESSAGE_BYTES && TG_MESSAGE_BYTES == 2048, "");
    static_assert(sizeof(TgTensorInfo) == 152 && offsetof(TgTensorInfo, shape) == 24 && TG_MAX_NDIM == 16,
                  "");
    static_assert(TG_ERROR_MEMORY == 3 && TG_DL_BOOL == 6 && TG_DL_FLOAT8_E4M3FN == 10, "");
    const TgProgram *program = &tg_program_model;
    float x[] = {1, 2, 3, 4, 5, 6}, scale = 0.5F;
    DLTensor input = host(x, kDLFloat, 32, 2, (int64_t[]){3, 2}),
             weight = host(&scale, kDLFloat, 32, 0, NULL);
    describe(program, &input);

    TgModel *model;
    TgContext *context;
    const char *name = "scale";
    assert(tg_model_load(program, 0, "missing.safetensors", &model, NULL) == TG_ERROR_FILE);
    assert(tg_model_create(program, 1, &name, &weight, 1, 0, &model, NULL) == TG_ERROR_DEVICE);
    assert(tg_model_create(program, 0, &name, &weight, 1, TG_BORROW, &model, NULL) == TG_OK);
    assert(tg_context_create(model, &context, NULL) == TG_OK);
    call(context, &input);
    tg_context_free(context);
    tg_model_free(model);
    return 0;
}
