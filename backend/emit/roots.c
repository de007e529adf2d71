#include "backend/emit/roots.h"

Tuple tuple_new(Emitter *e, int count)
{
    return (Tuple){NEW_ARRAY(&e->ctx->arena, Value, count), count};
}

Tuple tuple_select(Emitter *e, Value condition, Tuple a, Tuple b)
{
    Tuple chosen = tuple_new(e, a.count);
    for (int i = 0; i < a.count; i++)
        chosen.items[i] = gen_select(e->g, condition, a.items[i], b.items[i]);
    return chosen;
}

TupleVariable tuple_variable(Emitter *e, Tuple initial)
{
    TupleVariable variable = {NEW_ARRAY(&e->ctx->arena, Variable, initial.count), initial.count};
    for (int i = 0; i < initial.count; i++)
        variable.items[i] = gen_variable(e->g, "carry", initial.items[i]);
    return variable;
}

Tuple tuple_get(Emitter *e, TupleVariable variable)
{
    Tuple value = tuple_new(e, variable.count);
    for (int i = 0; i < variable.count; i++)
        value.items[i] = gen_get(e->g, variable.items[i]);
    return value;
}

void tuple_set(Emitter *e, TupleVariable variable, Tuple value)
{
    for (int i = 0; i < variable.count; i++)
        gen_set(e->g, variable.items[i], value.items[i]);
}

Scalar scan_of(Context *ctx, const Kernel *kernel)
{
    return kernel_find(ctx, kernel, SCALAR_SCAN).items[0];
}

Tuple scan_operands(Emitter *e, const Point *point)
{
    Scalar scan = scan_of(e->ctx, e->kernel);
    Tuple operands = tuple_new(e, scan->count);
    for (int i = 0; i < scan->count; i++)
        operands.items[i] = gen_splat(e->g, emit_scalar(e, point, scan->operands[i]), point->width);
    return operands;
}

static bool is_widened(Value value, DType dtype)
{
    return dtype == DTYPE_F32 && type_of(value).element == ELEMENT_F64;
}

static Value narrowed(Gen *g, Value value, DType dtype)
{
    return is_widened(value, dtype) ? gen_cast(g, value, ELEMENT_F32) : value;
}

static Value combine_constant(Emitter *e, Arg value, DType dtype)
{
    if (value.kind == ARG_INT && !expr_is_constant(value.size))
        return emit_convert(e->g, launch_size(e, value.size), DTYPE_I64, dtype);
    return emit_number(e->g, dtype, arg_as_number(value, dtype));
}

/* Skeletons also combine values that they then drop, so no check could tell a real divisor of 0. */
static void require_safe_divisor(Context *ctx, const Node *node)
{
    const Node *divisor = node->operands[1]->node;
    DType dtype = node->results[0]->type->dtype;
    if (divisor->prim == PRIM_SCALAR) {
        Arg value = divisor->args[0];
        bool varies = value.kind == ARG_INT && !expr_is_constant(value.size);
        if (varies ? value.size->min > 0 && value.size->max <= dtype_max(dtype)
                   : arg_as_number(value, dtype).i)
            return;
    }
    fail_at(ctx, node->loc, "an integer divisor inside a scan must be a constant other than 0");
}

static Value combine_node(Emitter *e, const Node *node, const Value *values)
{
    Gen *g = e->g;
    DType dtype = node->results[0]->type->dtype;
    if (node->prim == PRIM_SCALAR)
        return combine_constant(e, node->args[0], dtype);
    if (node_is(node, FAMILY_VIEW) || node->prim == PRIM_COPY)
        return values[node->operands[0]->id];
    if (prim_divides(node->prim) && !dtype_is_float(dtype))
        require_safe_divisor(e->ctx, node);
    Value operands[MAX_POINTWISE_OPERANDS] = {0};
    bool stays_wide = false;
    for (int i = 0; i < node->operand_count; i++) {
        operands[i] = values[node->operands[i]->id];
        stays_wide |= (node->prim == PRIM_ADD || node->prim == PRIM_MUL) && is_widened(operands[i], dtype);
    }
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = stays_wide ? gen_cast(g, operands[i], ELEMENT_F64)
                                 : narrowed(g, operands[i], node->operands[i]->type->dtype);
    if (stays_wide)
        return emit_apply(g, node->prim, DTYPE_F64, DTYPE_F64, operands);
    return emit_apply(g, node->prim, node->operands[node->operand_count - 1]->type->dtype, dtype, operands);
}

Tuple scan_call(Emitter *e, Tuple arguments)
{
    const Graph *combine = scan_of(e->ctx, e->kernel)->combine;
    Value *values = NEW_ARRAY(&e->ctx->arena, Value, combine->tensor_count);
    for (int i = 0; i < arguments.count; i++)
        values[combine->inputs.items[i]->results[0]->id] = arguments.items[i];
    VEC_EACH (node, combine->nodes)
        if ((*node)->kind == NODE_PRIMITIVE)
            values[(*node)->results[0]->id] = combine_node(e, *node, values);
    Tuple results = tuple_new(e, combine->outputs.count);
    for (int i = 0; i < results.count; i++)
        results.items[i] = values[combine->outputs.items[i]->operands[0]->id];
    return results;
}

Tuple scan_combine(Emitter *e, Tuple earlier, Tuple later)
{
    Tuple both = tuple_new(e, 2 * later.count);
    for (int i = 0; i < later.count; i++) {
        both.items[i] = earlier.items[i];
        both.items[later.count + i] = later.items[i];
    }
    Tuple results = scan_call(e, both);
    for (int i = 0; i < results.count; i++) {
        VectorType type = type_of(later.items[i]);
        results.items[i] = gen_splat(e->g, gen_cast(e->g, results.items[i], type.element), type.width);
    }
    return results;
}

void scan_define(Emitter *e, const Point *point, Tuple results)
{
    ScalarList scans = kernel_find(e->ctx, e->kernel, SCALAR_SCAN);
    VEC_EACH (scan, scans)
        emit_define(e, point, *scan, narrowed(e->g, results.items[(*scan)->number], (*scan)->dtype));
}

ElementType sort_key_type(Scalar sort)
{
    return dtype_bytes(sort->operands[0]->dtype) > 4 ? ELEMENT_I64 : ELEMENT_I32;
}

/* Sign and magnitude become two's complement, which also makes the zeros equal. */
static Value float_key(Gen *g, Value x, ElementType element)
{
    int64_t largest = element == ELEMENT_I64 ? INT64_MAX : INT32_MAX;
    Value bits = gen_bitcast(g, x, element);
    Value magnitude = gen_opi(g, OP_AND, bits, largest);
    Value is_negative = gen_opi(g, OP_LT, bits, 0);
    Value key = gen_select(g, is_negative, gen_negate(g, magnitude), magnitude);
    Value is_nan = gen_op(g, OP_NE, x, x);
    return gen_select(g, is_nan, gen_integer(g, element, largest), key);
}

Value sort_key(Emitter *e, const Point *point, Scalar sort)
{
    Gen *g = e->g;
    DType dtype = sort->operands[0]->dtype;
    ElementType element = sort_key_type(sort);
    Value x = emit_scalar(e, point, sort->operands[0]);
    Value key = dtype_is_float(dtype)
                    ? float_key(g, emit_convert(g, x, dtype, dtype_compute(dtype)), element)
                    : emit_convert(g, x, dtype, element == ELEMENT_I64 ? DTYPE_I64 : DTYPE_I32);
    return sort->flag ? gen_not(g, key) : key;
}

DType matmul_type(Scalar matmul)
{
    return dtype_bytes(matmul->dtype) < 4 ? DTYPE_I32 : matmul->dtype;
}

Value matmul_operand(Emitter *e, const Point *point, Scalar matmul, int number)
{
    Scalar operand = matmul->operands[number];
    Value x = emit_convert(e->g, emit_scalar(e, point, operand), operand->dtype, matmul_type(matmul));
    return gen_splat(e->g, x, point->width);
}

Value matmul_step(Gen *g, Value a, Value b, Value acc)
{
    if (element_is_float(type_of(acc).element))
        return gen_fma(g, a, b, acc);
    return gen_add(g, gen_mul(g, a, b), acc);
}

Value matmul_k_limit(Emitter *e, const Point *point, Scalar matmul, int number)
{
    Gen *g = e->g;
    Value least = number ? matmul_k_limit(e, point, matmul, 0) : gen_integer(g, ELEMENT_I64, 0);
    Value limit = gen_op(g, OP_MAX, emit_scalar(e, point, matmul->operands[2 + number]), least);
    return gen_op(g, OP_MIN, limit, gen_cast(g, launch_size(e, e->kernel->extents[ROLE_K]), ELEMENT_I64));
}

void matmul_define(Emitter *e, const Point *point, Scalar matmul, Value acc)
{
    emit_define(e, point, matmul, emit_convert(e->g, acc, matmul_type(matmul), matmul->dtype));
}
