/* Calls to operators and primitives, each of which makes one node. */
#include <string.h>

#include "frontend/eval/evaluator.h"
#include "ir/graph/control.h"
#include "ir/infer/rules.h"

/* What turning the values of one call into a node's arguments needs. */
typedef struct {
    Evaluator *ev;
    const char *callee;
    DType float_type; /* of the tensor that a float over dims becomes, and of a complex number's parts */
} Conversion;

static Arg to_arg(const Conversion *conversion, Value value)
{
    Evaluator *ev = conversion->ev;
    switch (value.kind) {
    case VALUE_NONE:
        return arg_none();
    case VALUE_BOOL:
        if (!expr_is_constant(value.integer))
            return arg_tensor(number_tensor(ev, value, DTYPE_BOOL));
        return arg_bool(value.integer->constant);
    case VALUE_INT:
        return arg_size(value.integer);
    case VALUE_FLOAT:
        return arg_float(value.real);
    case VALUE_FORMULA:
        return arg_tensor(number_tensor(ev, value, conversion->float_type));
    case VALUE_COMPLEX:
        return arg_tensor(number_tensor(ev, value, dtype_complex(conversion->float_type)));
    case VALUE_STRING:
        return arg_string(value.string);
    case VALUE_DTYPE:
        return arg_dtype(value.dtype);
    case VALUE_TENSOR:
        return arg_tensor(tensor_of(ev, value));
    case VALUE_GRAPH:
        return arg_graph(value.graph);
    case VALUE_LIST:
        break;
    default:
        fail(ev->ctx, "'%s' can't take %s as an argument", conversion->callee, value_description(ev, value));
    }
    nest(ev);
    spend(ev, value.count);
    Arg *items = NEW_ARRAY(ev->arena, Arg, value.count);
    for (int i = 0; i < value.count; i++)
        items[i] = to_arg(conversion, value.items[i]);
    unnest(ev);
    return (Arg){.kind = ARG_LIST, .count = value.count, .items = items};
}

Value value_from_arg(Evaluator *ev, Arg arg)
{
    switch (arg.kind) {
    case ARG_NONE:
        return NONE_VALUE;
    case ARG_BOOL:
        return value_bool(ev, arg.boolean);
    case ARG_INT:
        return value_size(arg.size);
    case ARG_FLOAT:
        return value_float(arg.real);
    case ARG_STRING:
        return value_string(arg.string);
    case ARG_DTYPE:
        return (Value){.kind = VALUE_DTYPE, .dtype = arg.dtype};
    case ARG_TENSOR:
        return value_tensor(arg.tensor);
    case ARG_GRAPH:
        return value_graph(arg.graph);
    case ARG_LIST:
        break;
    }
    Value *items, list = list_new(ev, arg.count, &items);
    for (int i = 0; i < arg.count; i++)
        items[i] = value_from_arg(ev, arg.items[i]);
    return list;
}

const Function *operator_function(const Operator *op)
{
    return ((const Binding *)op->definition)->declaration->function;
}

static Arg expand(const Operator *op, Graph *graph, const Arg *args)
{
    Evaluator *ev = ((Binding *)op->definition)->ev;
    Trace *outer = ev->trace;
    Trace trace = {.graph = graph};
    ev->trace = &trace;
    Value values = value_from_arg(ev, (Arg){.kind = ARG_LIST, .count = op->parameter_count, .items = args});
    Value result = run_function(ev, operator_function(op), NULL, values.items);
    Arg arg = to_arg(&(Conversion){ev, op->name, DTYPE_F32},
                     result.kind == VALUE_RECORD ? as_list(ev, result) : result);
    ev->trace = outer;
    return arg;
}

const Operator *operator_new(Evaluator *ev, Binding *binding)
{
    const Function *function = binding->declaration->function;
    Parameter *parameters = NEW_ARRAY(ev->arena, Parameter, function->parameters.count);
    Operator *op = NEW(ev->arena, Operator);
    *op = (Operator){.name = function->signature.name,
                     .level = strstr(function->loc.source->path, "/core/") ? LEVEL_CORE : LEVEL_ATEN,
                     .parameters = parameters,
                     .parameter_count = function->parameters.count,
                     .expand = expand,
                     .definition = binding};
    for (int i = 0; i < op->parameter_count; i++) {
        const Slot *slot = &function->parameters.items[i];
        parameters[i] = (Parameter){.name = slot->name, .has_default = slot->fallback != NULL};
        if (slot->fallback)
            parameters[i].fallback = to_arg(&(Conversion){ev, op->name, DTYPE_F32}, eval(ev, slot->fallback));
    }
    return op;
}

/* Whether a tensor or an element type among the values, or in a list of them, has that element type. */
static bool involves(const Value *values, int count, DType dtype)
{
    for (const Value *value = values; value < values + count; value++)
        if ((value->kind == VALUE_TENSOR && tensor_type(*value)->dtype == dtype) ||
            (value->kind == VALUE_DTYPE && value->dtype == dtype) ||
            (value->kind == VALUE_LIST && value->count && value->items[0].kind == VALUE_TENSOR &&
             involves(value->items, value->count, dtype)))
            return true;
    return false;
}

/* A number that becomes a tensor must not widen the other operands, nor lose their precision. */
static DType float_type_for(const Value *values, int count)
{
    return involves(values, count, DTYPE_F64) || involves(values, count, DTYPE_C128) ? DTYPE_F64 : DTYPE_F32;
}

/* Whether the call is on complex numbers, and the primitive does not take them as they are. */
static bool needs_parts(Prim prim, const Value *values, int count)
{
    return prim != PRIM_COMPLEX && !(prim_info(prim)->accepts & ON_COMPLEX) &&
           (involves(values, count, DTYPE_C64) || involves(values, count, DTYPE_C128));
}

Value call_operator(Evaluator *ev, const Operator *op, const Value *values)
{
    Conversion conversion = {ev, op->name, float_type_for(values, op->parameter_count)};
    Arg *args = NEW_ARRAY(ev->arena, Arg, op->parameter_count);
    for (int i = 0; i < op->parameter_count; i++)
        args[i] = values[i].kind ? to_arg(&conversion, values[i]) : op->parameters[i].fallback;
    return value_from_arg(ev, node_result(ev->ctx, build_operator(ev->trace->graph, op, args)));
}

typedef enum { TAKES_WHOLE, TAKES_ROW, TAKES_ELEMENT } Intake;

static void push_input_types(Evaluator *ev, Value tensors, Intake intake)
{
    expect_kind(ev, tensors, VALUE_LIST, "what a primitive passes to its function");
    for (int i = 0; i < tensors.count; i++) {
        const Type *type =
            tensor_type(expect_kind(ev, tensors.items[i], VALUE_TENSOR, "each item of the list"));
        if (intake == TAKES_ROW && type->shape.rank)
            type = type_of_row(ev->ctx, type);
        type = type_contiguous(ev->ctx, type->dtype, intake == TAKES_ELEMENT ? &(Shape){0} : &type->shape);
        VEC_PUSH(ev->arena, ev->stack, value_type(type));
    }
}

/* Returns the input types of the function that is the argument at `position`, as ir/graph/primitive.h
 * describes them. */
static Value input_types(Evaluator *ev, Prim prim, const Value *values, int position)
{
    int first = ev->stack.count;
    if (prim == PRIM_SCAN)
        push_input_types(ev, values[position + 1], TAKES_ELEMENT);
    if (prim == PRIM_WHILE_LOOP)
        push_input_types(ev, values[WHILE_CARRIED], TAKES_WHOLE);
    if (prim == PRIM_SCAN_LOOP) {
        push_input_types(ev, values[SCAN_CARRIED], TAKES_WHOLE);
        push_input_types(ev, values[SCAN_STACKS], TAKES_ROW);
    }
    push_input_types(ev, values[position + 1], prim == PRIM_SCAN ? TAKES_ELEMENT : TAKES_WHOLE);
    return pop_list(ev, first);
}

/* What the function captures is added to the list after it. */
static Value traced_argument(Evaluator *ev, Prim prim, Value *values, int position)
{
    Value result;
    Trace trace = trace_function(ev, values[position], input_types(ev, prim, values, position), &result);
    if (trace.assigned.count)
        fail(ev->ctx, "the function of prim.%s can't assign to the state '%s'", prim_info(prim)->name,
             trace.assigned.items[0]->declaration->slot.name);
    if (prim == PRIM_SCAN && trace.captures.count)
        fail(ev->ctx, "the function of prim.scan may use only its own arguments, not a %s from outside",
             type_text(ev->ctx, trace.captures.items[0]->type));
    Value captured = list_of_tensors(ev, trace.captures.items, trace.captures.count);
    values[position + 1] = list_join(ev, values[position + 1], captured);
    return value_graph(trace.graph);
}

Value call_primitive(Evaluator *ev, Prim prim, const Value *values, int count)
{
    if (prim == PRIM_SCALAR && count == 2 && value_is_scalar(values[0]) && values[1].kind == VALUE_DTYPE)
        return value_tensor(number_tensor(ev, values[0], values[1].dtype));
    if (prim == PRIM_RECUR)
        fail(ev->ctx, "only the compiler calls prim.recur; write 'scan'");
    if (prim == PRIM_REQUIRE)
        fail(ev->ctx, "only the compiler calls prim.require; write 'assert'");
    const PrimInfo *info = prim_info(prim);
    Conversion conversion = {ev, info->name, float_type_for(values, count)};
    Arg *args = NEW_ARRAY(ev->arena, Arg, count);
    if (count != (int)strlen(info->signature))
        infer_check_signature(ev->ctx, prim, args, count);
    if (needs_parts(prim, values, count))
        return call_library(ev, "_on_complex",
                            (Value[]){value_string(info->name), list_of(ev, values, count)}, 2);
    Value *given = arena_copy(ev->arena, values, (size_t)count * sizeof *values);
    for (int i = 0; i < count; i++) {
        if (info->signature[i] == 'g' && given[i].kind != VALUE_GRAPH)
            given[i] = traced_argument(ev, prim, given, i);
        args[i] = to_arg(&conversion, given[i]);
    }
    return value_from_arg(ev, node_result(ev->ctx, build_primitive(ev->trace->graph, prim, args, count)));
}
