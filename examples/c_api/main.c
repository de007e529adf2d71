/* Calls a compiled model from C.
 *
 *   tgc build smooth.tg --emit object      # writes smooth.o and smooth.h
 *   cc main.c smooth.o -I. -lmvec -lm -pthread -ldl -o smooth
 *
 * The tensors here are on the host, which serves every target: on cuda the call copies them. */
#include <stdio.h>
#include <stdlib.h>

#include "smooth.h"

enum { CHANNELS = 3, SAMPLES = 2, STEPS = 3 };

static DLTensor host_tensor(float *data, int ndim, int64_t *shape)
{
    return (DLTensor){
        .data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = {kDLFloat, 32, 1}, .shape = shape};
}

/* tg_model_load would read the weights from a .safetensors file instead. */
static TgStatus create_model(TgModel **model, TgError *error)
{
    float decay = 0.5F;
    const char *names[] = {"decay"};
    DLTensor weights[] = {host_tensor(&decay, 0, NULL)};
    return tg_model_create(&tg_program_smooth, 0, names, weights, 1, 0, model, error);
}

static TgStatus run_steps(TgContext *context, TgError *error)
{
    float samples[SAMPLES][CHANNELS] = {{6, 12, 20}, {10, 20, 28}};
    float smoothed[CHANNELS];
    DLTensor input = host_tensor(&samples[0][0], 2, (int64_t[]){SAMPLES, CHANNELS});
    DLTensor output = host_tensor(smoothed, 1, (int64_t[]){CHANNELS});
    int entry = tg_entry_find(&tg_program_smooth, "update");
    for (int step = 0; step < STEPS; step++) {
        TgStatus status = tg_run(context, entry, &input, 1, &output, 1, NULL, error);
        if (status != TG_OK)
            return status;
        printf("step %d: %g %g %g\n", step, smoothed[0], smoothed[1], smoothed[2]);
    }
    return TG_OK;
}

int main(void)
{
    TgError error;
    TgModel *model = NULL;
    TgContext *context = NULL;
    TgStatus status = create_model(&model, &error);
    if (status == TG_OK)
        status = tg_context_create(model, &context, &error);
    if (status == TG_OK)
        status = run_steps(context, &error);
    if (status != TG_OK)
        fprintf(stderr, "error: %s\n", error.message);
    tg_context_free(context);
    tg_model_free(model);
    return status == TG_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
