/* The primitives that make each element from one place, or from the same index of their operands. */
#include "ir/interpret/step.h"

#include <inttypes.h>

#include "ir/graph/measure.h"

__attribute__((format(printf, 2, 3))) static bool step_fail(const Step *step, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(step->fault->message, sizeof step->fault->message, format, arguments);
    va_end(arguments);
    return false;
}

bool step_out_of_memory(const Step *step)
{
    return step_fail(step, "out of memory");
}

static int64_t size_of(const Step *step, Arg size)
{
    return interpret_size(size.size, step->dims);
}

Number step_constant(const Step *step, Arg value, DType dtype)
{
    if (value.kind == ARG_INT)
        return number_convert((Number){.i = size_of(step, value)}, DTYPE_I64, dtype);
    return arg_as_number(value, dtype);
}

static void fill(const Array *array, Number value)
{
    for (int64_t at = array_elements(array) - 1; at >= 0; at--)
        array_set(array, at, value);
}

static bool run_source(const Step *step)
{
    const Array *result = step->results;
    if (step->node->prim == PRIM_SCALAR)
        fill(result, step_constant(step, step->node->args[0], result->dtype));
    else
        for (int64_t at = 0; at < result->sizes[0]; at++)
            array_set(result, at, (Number){.i = at});
    return true;
}

bool step_apply(const Step *step, const Node *node, const Number *operands, Number *result)
{
    DType from = node->operands[node->operand_count - 1]->type->dtype;
    DType to = node->results[0]->type->dtype;
    if (prim_divides(node->prim) && !dtype_is_float(to) && operands[1].i == 0)
        return step_fail(step, "integer division by zero");
    if (node->prim == PRIM_CHECK && !operands[0].i)
        return step_fail(step, "assertion failed%s%s", *node->args[1].string ? ": " : "",
                         node->args[1].string);
    *result = node->prim == PRIM_CHECK ? operands[0] : number_apply(node->prim, from, to, operands);
    return true;
}

static bool run_pointwise(const Step *step)
{
    int count = step->node->operand_count;
    Cursor cursors[MAX_POINTWISE_OPERANDS];
    for (int i = 0; i < count; i++)
        cursors[i] = cursor_start(&step->operands[i]);
    int64_t elements = array_elements(step->results);
    for (int64_t at = 0; at < elements; at++) {
        Number operands[MAX_POINTWISE_OPERANDS] = {0};
        for (int i = 0; i < count; i++)
            operands[i] = cursor_read(&cursors[i]);
        Number result = {0};
        if (!step_apply(step, step->node, operands, &result))
            return false;
        array_set(step->results, at, result);
    }
    return true;
}

/* Makes `view` a contiguous reference to the elements of `x`. */
static bool share_or_copy(Array *view, const Array *x)
{
    if (array_is_contiguous(x)) {
        *view = array_share(x);
        return true;
    }
    *view = *x;
    if (!array_allocate(view))
        return false;
    array_copy(view, x);
    return true;
}

static bool run_view(const Step *step)
{
    const Arg *args = step->node->args;
    const Array *x = step->operands;
    Array *result = step->results;
    Array base;
    if (step->node->prim != PRIM_RESHAPE)
        base = array_share(x);
    else if (!share_or_copy(&base, x))
        return step_out_of_memory(step);
    result->memory = base.memory;
    result->references = base.references;
    result->offset = base.offset;
    switch (step->node->prim) {
    case PRIM_BROADCAST:
        for (int axis = 0; axis < x->rank; axis++)
            result->strides[result->rank - x->rank + axis] = x->sizes[axis] == 1 ? 0 : x->strides[axis];
        break;
    case PRIM_RESHAPE:
        array_set_contiguous(result);
        break;
    case PRIM_PERMUTE:
        for (int axis = 0; axis < x->rank; axis++)
            result->strides[axis] = x->strides[arg_as_axis(args[1].items[axis])];
        break;
    case PRIM_BARRIER:
        *result = base;
        break;
    default:
        *result = array_window(x, arg_as_axis(args[1]), size_of(step, args[2]), size_of(step, args[3]),
                               size_of(step, args[4]));
    }
    return true;
}

static bool run_pad(const Step *step)
{
    const Array *x = step->operands;
    fill(step->results, step_constant(step, step->node->args[3], x->dtype));
    Array inside = *step->results;
    for (int axis = 0; axis < x->rank; axis++)
        inside =
            array_window(&inside, axis, size_of(step, step->node->args[1].items[axis]), x->sizes[axis], 1);
    array_copy(&inside, x);
    return true;
}

static bool run_cat(const Step *step)
{
    int axis = arg_as_axis(step->node->args[1]);
    int64_t start = 0;
    for (int i = 0; i < step->node->operand_count; i++) {
        const Array *piece = &step->operands[i];
        Array place = array_window(step->results, axis, start, piece->sizes[axis], 1);
        array_copy(&place, piece);
        start += piece->sizes[axis];
    }
    return true;
}

bool step_locate(const Step *step, Cursor *indices, const Array *x, int64_t *offset)
{
    bool wraps = step->node->args[2].boolean;
    *offset = x->offset;
    for (int axis = 0; axis < x->rank; axis++) {
        int64_t index = cursor_read(&indices[axis]).i;
        int64_t size = x->sizes[axis];
        if (index >= size || index < (wraps ? -size : 0))
            return step_fail(step, "index %" PRId64 " is out of range for an axis of size %" PRId64, index,
                             size);
        *offset += (index < 0 ? index + size : index) * x->strides[axis];
    }
    return true;
}

static bool run_gather(const Step *step)
{
    const Array *x = step->operands;
    Cursor indices[MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        indices[axis] = cursor_start(&step->operands[1 + axis]);
    int64_t elements = array_elements(step->results);
    for (int64_t at = 0; at < elements; at++) {
        int64_t offset;
        if (!step_locate(step, indices, x, &offset))
            return false;
        array_set(step->results, at, array_get(x, offset));
    }
    return true;
}

static bool run_measure(const Step *step)
{
    Expr dim = measure_dim(step->node);
    int64_t value = array_get(step->operands, step->operands->offset).i;
    step->dims[dim->constant] = value < dim->min || value > dim->max ? dim->min : value;
    return true;
}

bool step_run(const Step *step)
{
    if (node_is(step->node, FAMILY_VIEW))
        return run_view(step);
    if (node_is(step->node, FAMILY_CONTROL))
        return step_control(step);
    if (step->node->prim == PRIM_CUDA_KERNEL)
        return step_call(step, step->node->args[0].graph, step->operands, step->results);
    if (node_is(step->node, FAMILY_COLLECTIVE))
        return step_fail(step, "the interpreter is one process, and cannot run a collective");
    for (int i = 0; i < step->node->result_count; i++)
        if (!array_allocate(&step->results[i]))
            return step_out_of_memory(step);
    switch (prim_info(step->node->prim)->family) {
    case FAMILY_SOURCE:
        return run_source(step);
    case FAMILY_POINTWISE:
        return run_pointwise(step);
    case FAMILY_JOIN:
        return step->node->prim == PRIM_PAD ? run_pad(step) : run_cat(step);
    case FAMILY_GATHER:
        return run_gather(step);
    case FAMILY_SCATTER:
        return step_scatter(step);
    case FAMILY_REDUCE:
        return step_reduce(step);
    case FAMILY_SCAN:
        return step->node->prim == PRIM_SCAN ? step_scan(step) : step_recur(step);
    case FAMILY_MEASURE:
        return run_measure(step);
    case FAMILY_SORT:
        return step_argsort(step);
    case FAMILY_CONTRACT:
        return step->node->prim == PRIM_ATTEND ? step_attend(step) : step_matmul(step);
    default:
        UNREACHABLE();
    }
}
