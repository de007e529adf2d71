/* Checks the kinds of a primitive's arguments against the letters of its signature. */
#include <string.h>

#include "ir/infer/rules.h"

/* The letters of a signature. A capital is a list of what its small letter stands for. */
static const struct {
    char letter;
    ArgKind kind;
    bool is_list;
    const char *description;
} LETTERS[] = {
    {'t', ARG_TENSOR, false, "a tensor"},
    {'T', ARG_TENSOR, true, "a list of tensors"},
    {'n', ARG_INT, false, "an integer"},
    {'N', ARG_INT, true, "a list of integers"},
    {'a', ARG_INT, false, "an axis"},
    {'A', ARG_INT, true, "a list of axes"},
    {'v', ARG_FLOAT, false, "a number or a bool"},
    {'d', ARG_DTYPE, false, "an element type"},
    {'b', ARG_BOOL, false, "a bool"},
    {'s', ARG_STRING, false, "a string"},
    {'g', ARG_GRAPH, false, "a function"},
    {'L', ARG_LIST, false, "a list"},
};

static const char *describe(Context *ctx, Arg arg)
{
    static const char *const KINDS[] = {[ARG_NONE] = "None",       [ARG_BOOL] = "a bool",
                                        [ARG_INT] = "an integer",  [ARG_FLOAT] = "a float",
                                        [ARG_STRING] = "a string", [ARG_DTYPE] = "an element type",
                                        [ARG_LIST] = "a list",     [ARG_GRAPH] = "a function"};
    return arg.kind == ARG_TENSOR ? type_text(ctx, arg.tensor->type) : KINDS[arg.kind];
}

static void check_argument(Context *ctx, const PrimInfo *info, int position, Arg arg)
{
    int rule = 0;
    while (LETTERS[rule].letter != info->signature[position])
        rule++;
    ArgKind kind = LETTERS[rule].kind;
    const char *found = NULL;
    if (LETTERS[rule].is_list && arg.kind == ARG_LIST) {
        for (int i = 0; i < arg.count && !found; i++)
            if (arg.items[i].kind != kind)
                found = arena_printf(&ctx->arena, "a list that holds %s", describe(ctx, arg.items[i]));
        if (kind == ARG_INT && arg.count > MAX_RANK)
            fail(ctx, "a tensor has at most %d axes, not %d", MAX_RANK, arg.count);
    } else if (LETTERS[rule].is_list ||
               (arg.kind != kind && !(kind == ARG_FLOAT && (arg.kind == ARG_INT || arg.kind == ARG_BOOL)))) {
        found = describe(ctx, arg);
    }
    if (found)
        fail(ctx, "argument %d of prim.%s must be %s, not %s", position + 1, info->name,
             LETTERS[rule].description, found);
}

void infer_check_signature(Context *ctx, Prim prim, const Arg *args, int count)
{
    const PrimInfo *info = prim_info(prim);
    int expected = (int)strlen(info->signature);
    if (count != expected)
        fail(ctx, "prim.%s takes %d argument%s, not %d", info->name, expected, expected == 1 ? "" : "s",
             count);
    for (int i = 0; i < count; i++)
        check_argument(ctx, info, i, args[i]);
}
