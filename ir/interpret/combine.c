/* The primitives that make an element from many. Floats accumulate in f64 and are rounded once. */
#include <math.h>
#include <stdlib.h>

#include "ir/interpret/step.h"

/* The type that running totals are held in. */
static DType wide_type(DType dtype)
{
    return dtype_is_float(dtype) ? DTYPE_F64 : dtype;
}

static void set_rounded(const Array *array, int64_t offset, Number total)
{
    array_set(array, offset, number_convert(total, wide_type(array->dtype), array->dtype));
}

static Number combine(Prim combiner, DType dtype, Number total, Number next)
{
    return number_apply(combiner, wide_type(dtype), wide_type(dtype), (const Number[]){total, next});
}

/* Never NULL for lack of items. */
static void *allocate(int64_t count, size_t size)
{
    return calloc((size_t)count + 1, size);
}

/* The first element of each line along `axis`. */
static Array line_starts(const Array *array, int axis)
{
    return array_window(array, axis, 0, array->sizes[axis] > 0, 1);
}

/* Combines into `totals`, or replaces in the result when there are none. */
static bool apply_updates(const Step *step, Prim combiner, Number *totals)
{
    const Array *result = step->results;
    const Array *updates = &step->operands[1 + result->rank];
    Cursor indices[MAX_RANK];
    for (int axis = 0; axis < result->rank; axis++)
        indices[axis] = cursor_start(&step->operands[1 + axis]);
    Cursor update = cursor_start(updates);
    for (int64_t left = array_elements(updates); left > 0; left--) {
        int64_t at;
        if (!step_locate(step, indices, result, &at))
            return false;
        if (totals) {
            totals[at] = combine(combiner, result->dtype, totals[at], cursor_read(&update));
            set_rounded(result, at, totals[at]);
        } else {
            array_set(result, at, cursor_read(&update));
        }
    }
    return true;
}

bool step_scatter(const Step *step)
{
    const Array *result = step->results;
    array_copy(result, step->operands);
    Prim combiner = prim_scatter_combiner(step->node->args[4].string);
    if (combiner == PRIM_COPY)
        return apply_updates(step, combiner, NULL);
    int64_t elements = array_elements(result);
    Number *totals = allocate(elements, sizeof *totals);
    if (!totals)
        return step_out_of_memory(step);
    for (int64_t at = 0; at < elements; at++)
        totals[at] = array_get(result, at);
    bool ok = apply_updates(step, combiner, totals);
    free(totals);
    return ok;
}

bool step_reduce(const Step *step)
{
    const Array *x = step->operands;
    Arg axes = step->node->args[1];
    Prim combiner = prim_combiner(step->node->prim);
    /* With the reduced axes innermost, each result comes from one run of elements. */
    Array runs = *x;
    int kept = 0;
    int reduced = 0;
    int64_t length = 1;
    for (int axis = 0; axis < x->rank; axis++) {
        bool is_reduced = reduced < axes.count && arg_as_axis(axes.items[reduced]) == axis;
        int place = is_reduced ? step->results->rank + reduced++ : kept++;
        runs.sizes[place] = x->sizes[axis];
        runs.strides[place] = x->strides[axis];
        length *= is_reduced ? x->sizes[axis] : 1;
    }
    Cursor cursor = cursor_start(&runs);
    int64_t elements = array_elements(step->results);
    for (int64_t at = 0; at < elements; at++) {
        Number total = number_identity(combiner, x->dtype);
        for (int64_t i = 0; i < length; i++)
            total = combine(combiner, x->dtype, total, cursor_read(&cursor));
        set_rounded(step->results, at, total);
    }
    return true;
}

/* Inside a scan, f32 sums and products are running totals. */
static bool apply_in_scan(const Step *step, const Node *node, const Number *operands, Number *result)
{
    DType dtype = node->results[0]->type->dtype;
    if (node->prim == PRIM_SCALAR)
        *result = step_constant(step, node->args[0], dtype);
    else if (node_is(node, FAMILY_VIEW))
        *result = operands[0];
    else if (dtype == DTYPE_F32 && (node->prim == PRIM_ADD || node->prim == PRIM_MUL))
        *result = combine(node->prim, dtype, operands[0], operands[1]);
    else
        return step_apply(step, node, operands, result);
    return true;
}

/* Evaluates a function of scalars. `outputs` may be the same memory as `inputs`. */
static bool call(const Step *step, const Graph *function, const Number *inputs, Number *outputs)
{
    Number values[function->tensor_count + 1];
    for (int i = 0; i < function->inputs.count; i++)
        values[function->inputs.items[i]->results[0]->id] = inputs[i];
    VEC_EACH (each, function->nodes) {
        const Node *node = *each;
        if (node->kind == NODE_INPUT || !node->result_count)
            continue;
        Number operands[node->operand_count + 1];
        for (int i = 0; i < node->operand_count; i++)
            operands[i] = values[node->operands[i]->id];
        Number *results = &values[node->results[0]->id];
        if (node->body ? !call(step, node->body, operands, results)
                       : !apply_in_scan(step, node, operands, results))
            return false;
    }
    for (int i = 0; i < function->outputs.count; i++)
        outputs[i] = values[function->outputs.items[i]->operands[0]->id];
    return true;
}

/* Scans the line that starts at `from` in each operand and at `to` in the results. */
static bool scan_line(const Step *step, int axis, const int64_t *from, int64_t to)
{
    int count = step->node->operand_count;
    Number pair[2 * count]; /* the totals so far, then the next elements */
    for (int64_t at = 0; at < step->results->sizes[axis]; at++) {
        for (int i = 0; i < count; i++)
            pair[(at ? count : 0) + i] =
                array_get(&step->operands[i], from[i] + at * step->operands[i].strides[axis]);
        if (at && !call(step, step->node->args[0].graph, pair, pair))
            return false;
        for (int i = 0; i < count; i++)
            set_rounded(&step->results[i], to + at * step->results->strides[axis], pair[i]);
    }
    return true;
}

bool step_scan(const Step *step)
{
    int count = step->node->operand_count;
    int axis = arg_as_axis(step->node->args[2]);
    Array starts = line_starts(step->results, axis);
    Cursor line = cursor_start(&starts);
    for (int64_t left = array_elements(&starts); left > 0; left--) {
        int64_t from[count];
        for (int i = 0; i < count; i++) {
            from[i] = step->operands[i].offset;
            for (int other = 0; other < starts.rank; other++)
                from[i] += line.index[other] * step->operands[i].strides[other];
        }
        if (!scan_line(step, axis, from, cursor_next(&line)))
            return false;
    }
    return true;
}

static int64_t offset_at(const Array *x, int64_t outer, int64_t row, int64_t column)
{
    return x->offset + (x->rank > 2 ? outer * x->strides[0] : 0) + row * x->strides[x->rank - 2] +
           column * x->strides[x->rank - 1];
}

static bool recur_at(const Step *step, int64_t time, int64_t row, int64_t unit)
{
    const Graph *cell = step->node->args[0].graph;
    int stacks = step->node->args[1].count, states = step->node->args[2].count;
    const Array *old = time ? step->results : step->operands + stacks,
                *weights = step->operands + stacks + states;
    Number values[cell->inputs.count];
    for (int i = 0; i < stacks; i++)
        values[i] = array_get(&step->operands[i], offset_at(&step->operands[i], time, row, unit));
    for (int i = 0; i < states; i++)
        values[stacks + i] = array_get(&old[i], offset_at(&old[i], time - 1, row, unit));
    for (int gate = 0; gate < weights->sizes[0]; gate++) {
        double sum = 0;
        for (int64_t k = 0; k < weights->sizes[2]; k++)
            sum += array_get(old, offset_at(old, time - 1, row, k)).f *
                   array_get(weights, offset_at(weights, gate, unit, k)).f;
        values[stacks + states + gate].f = dtype_round(DTYPE_F32, sum);
    }
    if (!call(step, cell, values, values))
        return false;
    for (int i = 0; i < states; i++)
        set_rounded(&step->results[i], offset_at(&step->results[i], time, row, unit), values[i]);
    return true;
}

bool step_recur(const Step *step)
{
    const int64_t *sizes = step->results->sizes;
    for (int64_t i = 0; i < array_elements(step->results); i++)
        if (!recur_at(step, i / sizes[2] / sizes[1], i / sizes[2] % sizes[1], i % sizes[2]))
            return false;
    return true;
}

typedef struct {
    Number key;
    int64_t position;
} SortItem;

typedef struct {
    bool is_float, is_descending;
} SortOrder;

static int compare_items(const void *first, const void *second, void *data)
{
    const SortItem *a = first;
    const SortItem *b = second;
    const SortOrder *order = data;
    int sign = (a->key.i > b->key.i) - (a->key.i < b->key.i);
    if (order->is_float && (isnan(a->key.f) || isnan(b->key.f)))
        sign = (isnan(a->key.f) != 0) - (isnan(b->key.f) != 0);
    else if (order->is_float)
        sign = (a->key.f > b->key.f) - (a->key.f < b->key.f);
    if (sign)
        return order->is_descending ? -sign : sign;
    return (a->position > b->position) - (a->position < b->position);
}

bool step_argsort(const Step *step)
{
    const Array *x = step->operands;
    const Array *result = step->results;
    int axis = arg_as_axis(step->node->args[1]);
    SortOrder order = {dtype_is_float(x->dtype), step->node->args[2].boolean};
    int64_t length = x->sizes[axis];
    SortItem *items = allocate(length, sizeof *items);
    if (!items)
        return step_out_of_memory(step);
    Array sources = line_starts(x, axis);
    Array targets = line_starts(result, axis);
    Cursor source = cursor_start(&sources);
    Cursor target = cursor_start(&targets);
    for (int64_t left = array_elements(&sources); left > 0; left--) {
        int64_t from = cursor_next(&source);
        int64_t to = cursor_next(&target);
        for (int64_t at = 0; at < length; at++)
            items[at] = (SortItem){array_get(x, from + at * x->strides[axis]), at};
        qsort_r(items, (size_t)length, sizeof *items, compare_items, &order);
        for (int64_t at = 0; at < length; at++)
            array_set(result, to + at * result->strides[axis], (Number){.i = items[at].position});
    }
    free(items);
    return true;
}
