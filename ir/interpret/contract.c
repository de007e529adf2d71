/* Matmuls and attention. Floats accumulate in f64 and are rounded once. */
#include <math.h>
#include <stdlib.h>

#include "ir/interpret/step.h"

/* One matrix of a batch, or the array itself if it has no batch. */
static Array matrix_at(const Array *array, int64_t batch)
{
    Array matrix = *array;
    if (array->rank == 2)
        return matrix;
    matrix.offset += batch * array->strides[0];
    matrix.rank = 2;
    for (int axis = 0; axis < 2; axis++) {
        matrix.sizes[axis] = array->sizes[axis + 1];
        matrix.strides[axis] = array->strides[axis + 1];
    }
    return matrix;
}

static int64_t matrix_offset(const Array *matrix, int64_t row, int64_t column)
{
    return matrix->offset + row * matrix->strides[0] + column * matrix->strides[1];
}

static void add_scaled(Number *totals, const Number *column, int64_t rows, Number factor, bool is_float)
{
    if (is_float)
        for (int64_t m = 0; m < rows; m++)
            totals[m].f += column[m].f * factor.f;
    else
        for (int64_t m = 0; m < rows; m++)
            totals[m].i = (int64_t)((uint64_t)totals[m].i + (uint64_t)column[m].i * (uint64_t)factor.i);
}

/* Decodes each element only once. `scratch` has room for the columns of `a` and one more. */
static void multiply(const Array *result, const Array *a, const Array *b, Number *scratch)
{
    int64_t rows = a->sizes[0];
    int64_t k_size = a->sizes[1];
    bool is_float = dtype_is_float(a->dtype);
    for (int64_t k = 0; k < k_size; k++)
        for (int64_t m = 0; m < rows; m++)
            scratch[k * rows + m] = array_get(a, matrix_offset(a, m, k));
    Number *totals = &scratch[k_size * rows];
    for (int64_t n = 0; n < b->sizes[1]; n++) {
        for (int64_t m = 0; m < rows; m++)
            totals[m] = number_identity(PRIM_ADD, a->dtype);
        for (int64_t k = 0; k < k_size; k++)
            add_scaled(totals, &scratch[k * rows], rows, array_get(b, matrix_offset(b, k, n)), is_float);
        for (int64_t m = 0; m < rows; m++)
            array_set(result, matrix_offset(result, m, n),
                      number_convert(totals[m], is_float ? DTYPE_F64 : DTYPE_I64, result->dtype));
    }
}

/* Keeps the part of an axis from `first` to `end`, as far as it exists. */
static void narrow(Array *matrix, int axis, int64_t first, int64_t end)
{
    int64_t size = matrix->sizes[axis];
    first = first < 0 ? 0 : first < size ? first : size;
    matrix->offset += first * matrix->strides[axis];
    matrix->sizes[axis] = (end < first ? first : end < size ? end : size) - first;
}

static int64_t limit_at(const Array *limits, int64_t number)
{
    return number < 0 ? 0 : array_get(limits, limits->offset + number * limits->strides[0]).i;
}

static void multiply_batch(const Step *step, Array a, Array b, int64_t batch, Number *scratch)
{
    Array result = matrix_at(step->results, batch);
    Prim prim = step->node->prim;
    if (prim == PRIM_GROUPED_MATMUL || prim == PRIM_RANGED_MATMUL) {
        int64_t first = limit_at(&step->operands[2], prim == PRIM_GROUPED_MATMUL ? batch - 1 : batch);
        int64_t end = limit_at(&step->operands[step->node->operand_count - 1], batch);
        bool is_by_rows = step->results->rank == 2;
        narrow(&a, is_by_rows ? 0 : 1, first, end);
        narrow(is_by_rows ? &result : &b, 0, first, end);
    }
    multiply(&result, &a, &b, scratch);
}

/* A grouped matmul leaves the rows past its last end alone, so they are first given a sum of nothing. */
static bool multiply_batches(const Step *step, const Array *left, const Array *right)
{
    int64_t count = left->sizes[left->rank - 2] * (left->sizes[left->rank - 1] + 1);
    Number *scratch = calloc((size_t)count + 1, sizeof *scratch);
    if (!scratch)
        return step_out_of_memory(step);
    const Array *batched = right->rank == 3 ? right : step->results;
    if (batched->rank > step->results->rank) {
        Array nothing = *left, first = matrix_at(right, 0);
        narrow(&nothing, 1, 0, 0);
        multiply(step->results, &nothing, &first, scratch);
    }
    for (int64_t batch = 0; batch < (batched->rank == 2 ? 1 : batched->sizes[0]); batch++)
        multiply_batch(step, matrix_at(left, batch), matrix_at(right, batch), batch, scratch);
    free(scratch);
    return true;
}

/* Gives f64s. `axis` is that of K. */
static bool times_block_scales(Array *product, const Array *codes, const Array *scales, int axis)
{
    *product = *codes;
    product->dtype = DTYPE_F64;
    if (!array_allocate(product))
        return false;
    for (int64_t row = 0; row < codes->sizes[0]; row++) {
        for (int64_t column = 0; column < codes->sizes[1]; column++) {
            int64_t at =
                matrix_offset(scales, axis ? row : row / FP8_BLOCK, axis ? column / FP8_BLOCK : column);
            double code = array_get(codes, matrix_offset(codes, row, column)).f;
            array_set(product, matrix_offset(product, row, column),
                      (Number){.f = code * array_get(scales, at).f});
        }
    }
    return true;
}

static bool multiply_scaled(const Step *step)
{
    Array a, b;
    if (!times_block_scales(&a, &step->operands[0], &step->operands[2], 1))
        return step_out_of_memory(step);
    bool has_both = times_block_scales(&b, &step->operands[1], &step->operands[3], 0);
    bool ok = has_both ? multiply_batches(step, &a, &b) : step_out_of_memory(step);
    array_release(&a);
    if (has_both)
        array_release(&b);
    return ok;
}

bool step_matmul(const Step *step)
{
    if (step->node->prim == PRIM_FP8_MATMUL && step->node->args[2].count)
        return multiply_scaled(step);
    return multiply_batches(step, &step->operands[0],
                            &step->operands[step->node->prim == PRIM_B2B_MATMUL ? 2 : 1]);
}

/* Writes the softmax of the next `length` scores, and gives the two statistics that attention may keep. */
static void softmax_row(Cursor *weights, Cursor *scores, int64_t length, bool zero_masked, double *kept)
{
    Cursor for_top = *scores, for_total = *scores;
    Number top = {.f = -INFINITY};
    for (int64_t i = 0; i < length; i++)
        top = number_apply(PRIM_MAXIMUM, DTYPE_F32, DTYPE_F32, (Number[]){top, cursor_read(&for_top)});
    double total = 0;
    for (int64_t i = 0; i < length; i++)
        total += exp(cursor_read(&for_total).f - top.f);
    bool is_zeroed = zero_masked && top.f == -INFINITY;
    kept[0] = is_zeroed ? 0 : top.f;
    kept[1] = is_zeroed ? 0 : log(total);
    for (int64_t i = 0; i < length; i++) {
        double weight = exp(cursor_read(scores).f - top.f) / total;
        if (is_zeroed)
            weight = 0;
        cursor_write(weights, (Number){.f = dtype_round(weights->array->dtype, weight)});
    }
}

static void drop_out(Array *weights, const Array *spared)
{
    Cursor flags = cursor_start(spared);
    for (int64_t i = 0; i < array_elements(weights); i++)
        if (!cursor_read(&flags).i)
            array_set(weights, i, (Number){0});
}

bool step_attend(const Step *step)
{
    const Array *v = &step->operands[2];
    Array weights = step->operands[0];
    weights.dtype = v->dtype;
    if (!array_allocate(&weights))
        return step_out_of_memory(step);
    Cursor to = cursor_start(&weights);
    Cursor from = cursor_start(&step->operands[0]);
    int64_t length = weights.sizes[weights.rank - 1];
    for (int64_t row = 0; row * length < array_elements(&weights); row++) {
        double kept[2];
        softmax_row(&to, &from, length, step->node->args[3].boolean, kept);
        for (int i = 1; i < step->node->result_count; i++)
            array_set(&step->results[i], row, (Number){.f = dtype_round(DTYPE_F32, kept[i - 1])});
    }
    if (step->node->args[5].count)
        drop_out(&weights, &step->operands[3]);
    bool ok = multiply_batches(step, &weights, v);
    array_release(&weights);
    return ok;
}
