/* Matches what a program passes to a hand-written kernel with what the kernel declares. */
#include <string.h>

#include "backend/handwritten/handwritten.h"
#include "ir/graph/cuda_kernel.h"

enum { ADDRESS_BYTES = 8 };

static const char *ctype_text(Context *ctx, CType type)
{
    static const char *const NAMES[] = {[C_SIGNED] = "int",  [C_UNSIGNED] = "uint",        [C_BOOL] = "bool",
                                        [C_HALF] = "__half", [C_BFLOAT] = "__nv_bfloat16", [C_BITS] = ".b",
                                        [C_WORD] = ".u"};
    if (type.kind == C_OTHER)
        return type.passing == BY_VALUE           ? "a struct"
               : type.passing == BY_CONST_POINTER ? "a pointer to const"
                                                  : "a pointer";
    const char *name = type.kind != C_FLOAT           ? NAMES[type.kind]
                       : type.bytes == sizeof(double) ? "double"
                                                      : "float";
    if (type.kind <= C_UNSIGNED || type.kind >= C_BITS)
        name = arena_printf(&ctx->arena, "%s%d%s", name, 8 * type.bytes, type.kind <= C_UNSIGNED ? "_t" : "");
    return arena_printf(&ctx->arena, "%s%s%s", type.passing == BY_CONST_POINTER ? "const " : "", name,
                        type.passing == BY_VALUE ? "" : " *");
}

static bool takes_address(CType type)
{
    return type.passing != BY_VALUE || (type.kind >= C_BITS && type.bytes == ADDRESS_BYTES);
}

/* A narrow float may also be handled as its bits. */
static bool points_to(CType type, DType dtype)
{
    if (type.passing == BY_VALUE || type.kind == C_OTHER)
        return takes_address(type);
    if (type.bytes != dtype_bytes(dtype))
        return false;
    if (type.kind <= C_UNSIGNED)
        return dtype != DTYPE_F32 && dtype != DTYPE_F64;
    return type.kind == (dtype == DTYPE_BOOL     ? C_BOOL
                         : dtype == DTYPE_F16    ? C_HALF
                         : dtype == DTYPE_BF16   ? C_BFLOAT
                         : dtype_is_float(dtype) ? C_FLOAT
                                                 : C_SIGNED);
}

static bool takes_integer(CType type)
{
    return type.passing == BY_VALUE && (type.kind <= C_BOOL || type.kind >= C_BITS);
}

/* PTX does not tell signed from unsigned, so only what fits a signed integer is safe there. */
static Expr integer_fits(Context *ctx, CType type, Expr value)
{
    Expr is_natural = expr_less_equal(ctx, expr_int(ctx, 0), value);
    if (type.bytes >= (int)sizeof(int64_t))
        return type.kind == C_UNSIGNED ? is_natural : expr_int(ctx, 1);
    bool is_unsigned = type.kind == C_UNSIGNED || type.kind == C_BOOL;
    int64_t values = type.kind == C_BOOL ? 2 : (int64_t)1 << 8 * type.bytes,
            least = is_unsigned ? 0 : -values / 2;
    Expr is_above = expr_less_equal(ctx, expr_int(ctx, least), value);
    return expr_mul(ctx, is_above, expr_less(ctx, value, expr_int(ctx, least + values)));
}

/* The type that a constant number is passed in as a float, or DTYPE_BOOL if it can't be. */
static DType float_type(CType type, Arg number)
{
    if (type.passing != BY_VALUE || (number.kind == ARG_INT && !expr_is_constant(number.size)))
        return DTYPE_BOOL;
    if (type.kind == C_HALF || type.kind == C_BFLOAT)
        return type.kind == C_HALF ? DTYPE_F16 : DTYPE_BF16;
    if (type.kind != C_FLOAT && type.kind != C_BITS)
        return DTYPE_BOOL;
    return type.bytes == sizeof(double) ? DTYPE_F64 : type.bytes == sizeof(float) ? DTYPE_F32 : DTYPE_BOOL;
}

/* The driver reads as many of a word's low bytes as the parameter has. */
static Expr float_word(Context *ctx, Arg arg, DType dtype)
{
    Number number = arg_as_number(arg, dtype);
    return dtype == DTYPE_F64 ? expr_literal(ctx, number.f)
                              : expr_int(ctx, (int64_t)number_bits(number, dtype));
}

static const Type *tensor_type(const Node *node, int tensor)
{
    return (tensor < node->operand_count ? node->operands[tensor]
                                         : node->results[tensor - node->operand_count])
        ->type;
}

static const char *argument_text(Context *ctx, const Node *node, Arg arg)
{
    int tensor = cuda_kernel_tensor(arg);
    if (tensor >= 0)
        return arena_printf(&ctx->arena, "the %s %s", tensor < node->operand_count ? "input" : "result",
                            type_text(ctx, tensor_type(node, tensor)));
    if (arg.kind == ARG_INT)
        return arena_printf(&ctx->arena, "the integer %s", expr_text(ctx, arg.size));
    return arg.kind == ARG_FLOAT ? "a float" : arg.kind == ARG_BOOL ? "a bool" : "None";
}

/* Returns 1 where the parameter takes the argument, and else 0. The dims may decide it. */
static Expr convert(Context *ctx, const Node *node, CType type, Arg arg, LaunchInput *input)
{
    int tensor = cuda_kernel_tensor(arg);
    *input = (LaunchInput){.kind = INPUT_SIZE, .size = expr_int(ctx, 0)};
    if (tensor >= 0) {
        *input = (LaunchInput){.kind = INPUT_ARGUMENT, .number = tensor};
        return expr_int(ctx, points_to(type, tensor_type(node, tensor)->dtype) &&
                                 (tensor < node->operand_count || type.passing != BY_CONST_POINTER));
    }
    if (arg.kind == ARG_NONE)
        return expr_int(ctx, takes_address(type));
    if (arg.kind != ARG_FLOAT && takes_integer(type)) {
        input->size = arg.kind == ARG_BOOL ? expr_int(ctx, arg.boolean) : arg.size;
        return integer_fits(ctx, type, input->size);
    }
    DType dtype = float_type(type, arg);
    if (dtype != DTYPE_BOOL)
        input->size = float_word(ctx, arg, dtype);
    return expr_int(ctx, dtype != DTYPE_BOOL);
}

static const char *signature_text(Context *ctx, const PtxEntry *entry)
{
    Text text = {.arena = &ctx->arena};
    VEC_EACH (type, entry->parameters)
        text_printf(&text, "%s%s", text.length ? ", " : "", ctype_text(ctx, *type));
    return text_string(&text);
}

void pass_arguments(Context *ctx, const Node *node, const PtxEntry *entry, Launch *launch)
{
    Arg given = node->args[CUDA_PARAMETERS];
    const char *name = node->args[CUDA_NAME].string[0] ? node->args[CUDA_NAME].string : entry->symbol;
    if (given.count != entry->parameters.count)
        fail(ctx, "the kernel '%s' takes %d arguments (%s), but gets %d", name, entry->parameters.count,
             signature_text(ctx, entry), given.count);
    Expr misfit = expr_int(ctx, 0);
    for (int i = 0; i < given.count; i++) {
        LaunchInput input;
        Expr fits = convert(ctx, node, entry->parameters.items[i], given.items[i], &input);
        if (expr_is(fits, 0))
            fail(ctx, "parameter %d of the kernel '%s' is %s, but gets %s", i + 1, name,
                 ctype_text(ctx, entry->parameters.items[i]), argument_text(ctx, node, given.items[i]));
        misfit = expr_max(ctx, misfit, expr_scale(ctx, expr_not(ctx, fits), i + 1));
        VEC_PUSH(&ctx->arena, launch->inputs, input);
    }
    launch->shape[TG_SHAPE_MISFIT] = misfit;
}
