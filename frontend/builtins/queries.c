/* Built-ins that tell what is known at compile time about a value, a size or a tensor's strides. */
#include "frontend/builtins/builtins.h"
#include "frontend/sources.h"

static Value run_kind(Evaluator *ev, Value self, const Value *args)
{
    (void)ev, (void)self;
    return value_string(kind_name(args[0].kind));
}

static Value run_proves(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Expr condition = condition_of(ev, args[0]);
    if (is_granted(ev, condition))
        return value_bool(ev, true);
    if (ev->open_assertions && !expr_is_constant(condition))
        VEC_PUSH(ev->arena, ev->doubts, condition);
    return value_bool(ev, expr_is(condition, 1));
}

static Value run_is_constant(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Value leaves = args[0].kind == VALUE_LIST ? leaves_of(ev, args[0]) : (Value){.count = 1, .items = args};
    for (int i = 0; i < leaves.count; i++)
        if (!value_is_constant(leaves.items[i]))
            return value_bool(ev, false);
    return value_bool(ev, true);
}

static Value run_bound(Evaluator *ev, Value self, const Value *args)
{
    Expr size = expect_size(ev, args[0], "a size");
    return value_int(ev, self.builtin->variant ? size->max : size->min);
}

static Value run_exact_div(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Expr a = expect_size(ev, args[0], "a size");
    Expr b = expect_size(ev, args[1], "a size");
    Expr quotient = expr_is(b, 0) ? NULL : expr_exact_div(ev->ctx, a, b);
    return quotient ? value_size(quotient) : NONE_VALUE;
}

static const Type *expect_tensor(Evaluator *ev, Value value)
{
    return tensor_type(expect_kind(ev, value, VALUE_TENSOR, "the argument"));
}

static Value run_view_strides(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Shape strides, shape = expect_shape(ev, args[1]);
    bool is_view = type_view_strides(ev->ctx, expect_tensor(ev, args[0]), &shape, &strides);
    return is_view ? value_shape(ev, &strides) : NONE_VALUE;
}

static Value run_stride_order(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Value tensors = as_list(ev, args[0]);
    const Type **types = NEW_ARRAY(ev->arena, const Type *, tensors.count);
    for (int i = 0; i < tensors.count; i++)
        types[i] = expect_tensor(ev, tensors.items[i]);
    int order[MAX_RANK];
    type_order(ev->ctx, types, tensors.count, order);
    return value_from_arg(ev, arg_axes(ev->ctx, order, types[0]->shape.rank));
}

static Value run_stride(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Value strides = value_shape(ev, &expect_tensor(ev, args[0])->strides);
    return args[1].kind && args[1].kind != VALUE_NONE ? get_item(ev, strides, list_of(ev, &args[1], 1))
                                                      : strides;
}

static Value run_is_contiguous(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    return value_bool(ev, type_is_contiguous(ev->ctx, expect_tensor(ev, args[0])));
}

static Value run_definition(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Value definition = lookup_library(ev, args[0].string);
    return definition.kind ? definition : NONE_VALUE;
}

/* Standard output belongs to dumps and to the program's results. Like an assertion, a print makes a call
 * worth making that gives back its argument. */
static Value run_print(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Text line = {.arena = ev->arena};
    for (int i = 0; i < args[0].count; i++)
        text_printf(&line, "%s%s", i ? " " : "", value_text(ev, args[0].items[i]));
    fprintf(ev->ctx->errors, "%s\n", text_string(&line));
    ev->assertions++;
    return NONE_VALUE;
}

static Value run_beside_source(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    return value_string(import_path(ev->ctx, user_loc(ev->ctx).source->path, args[0].string));
}

const BuiltinSpec QUERY_BUILTINS[] = {
    {"print", "*values", run_print, 0},
    {"_kind", "value", run_kind, 0},
    {"_proves", "condition", run_proves, 0},
    {"_is_constant", "value", run_is_constant, 0},
    {"_lower_bound", "size", run_bound, false},
    {"_upper_bound", "size", run_bound, true},
    {"_exact_div", "a b", run_exact_div, 0},
    {"_view_strides", "self shape", run_view_strides, 0},
    {"_stride_order", "tensors", run_stride_order, 0},
    {"_definition", "name", run_definition, 0},
    {"_beside_source", "path", run_beside_source, 0},
    {"stride", "self dim?", run_stride, 0},
    {"is_contiguous", "self", run_is_contiguous, 0},
    {0},
};
