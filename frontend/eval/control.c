/* Calls to the control primitives, whose functions take their tensors one by one. */
#include "ir/control.h"

#include <string.h>

#include "frontend/eval/evaluator.h"

static TensorList tensors_of(Evaluator *ev, Value list)
{
    expect_kind(ev, list, VALUE_LIST, "what a function is given");
    TensorList tensors = {0};
    for (int i = 0; i < list.count; i++)
        VEC_PUSH(ev->arena, tensors, tensor_of(ev, list.items[i]));
    return tensors;
}

static void push_types(Evaluator *ev, const TensorList *tensors, bool by_row)
{
    VEC_EACH (tensor, *tensors) {
        const Type *type = (*tensor)->type;
        type = by_row ? type_of_row(ev->ctx, type) : type_contiguous(ev->ctx, type->dtype, &type->shape);
        VEC_PUSH(ev->arena, ev->stack, value_type(type));
    }
}

/* The function at `position` takes the list after it, and in a loop the earlier ones first. */
static Arg traced(Evaluator *ev, Prim prim, Value function, TensorList *lists, int position)
{
    int first = ev->stack.count;
    for (int i = prim == PRIM_COND ? position : 0; i <= position + 1; i++)
        push_types(ev, &lists[i], prim == PRIM_SCAN_LOOP && i == SCAN_STACKS);
    Value result;
    Trace trace = trace_function(ev, function, pop_list(ev, first), &result);
    VEC_EACH (captured, trace.captures)
        VEC_PUSH(ev->arena, lists[position + 1], *captured);
    return arg_graph(trace.graph);
}

const Arg *control_args(Evaluator *ev, Prim prim, const Value *values)
{
    const char *signature = prim_info(prim)->signature;
    int count = (int)strlen(signature);
    Arg *args = NEW_ARRAY(ev->arena, Arg, count);
    TensorList *lists = NEW_ARRAY(ev->arena, TensorList, count);
    for (int i = 0; i < count; i++)
        if (signature[i] == 'T')
            lists[i] = tensors_of(ev, values[i]);
    for (int i = 0; i < count; i++)
        args[i] = signature[i] == 'g'   ? traced(ev, prim, values[i], lists, i)
                  : signature[i] == 'T' ? arg_tensors(ev->ctx, lists[i].items, lists[i].count)
                                        : arg_tensor(tensor_of(ev, values[i]));
    return args;
}

Value control_build(Evaluator *ev, Prim prim, const Arg *args)
{
    const Node *node = build_primitive(ev->trace->graph, prim, args, (int)strlen(prim_info(prim)->signature));
    return list_of_tensors(ev, node->results, node->result_count);
}
