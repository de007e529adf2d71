/* Calls two builds of count.tg. */
#include <stdio.h>

#include "first.h"
#include "second-one.h"

static int print_count(const TgProgram *program)
{
    long values[3];
    DLTensor output = {
        .data = values, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLInt, 64, 1}, .shape = (int64_t[]){3}};
    TgModel *model;
    TgContext *context;
    TgError error;
    if (tg_model_load(program, 0, NULL, &model, &error) || tg_context_create(model, &context, &error) ||
        tg_run(context, 0, NULL, 0, &output, 1, NULL, &error)) {
        puts(error.message);
        return 1;
    }
    printf("%ld %ld %ld\n", values[0], values[1], values[2]);
    tg_context_free(context);
    tg_model_free(model);
    return 0;
}

int main(void)
{
    return print_count(&tg_program_first) || print_count(&tg_program_second_one);
}
