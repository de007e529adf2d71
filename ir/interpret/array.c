#include "ir/interpret/array.h"

#include <stdlib.h>
#include <string.h>

int64_t array_elements(const Array *array)
{
    int64_t elements = 1;
    for (int axis = 0; axis < array->rank; axis++)
        elements *= array->sizes[axis];
    return elements;
}

void array_set_contiguous(Array *array)
{
    int64_t stride = 1;
    for (int axis = array->rank - 1; axis >= 0; axis--) {
        array->strides[axis] = stride;
        stride *= array->sizes[axis];
    }
}

bool array_is_contiguous(const Array *array)
{
    Array dense = *array;
    array_set_contiguous(&dense);
    for (int axis = 0; axis < array->rank; axis++)
        if (array->sizes[axis] > 1 && array->strides[axis] != dense.strides[axis])
            return false;
    return true;
}

bool array_allocate(Array *array)
{
    /* The count of references heads the block. */
    size_t header = sizeof(max_align_t);
    array->references = malloc(header + (size_t)array_elements(array) * (size_t)dtype_bytes(array->dtype));
    if (!array->references)
        return false;
    *array->references = 1;
    array->memory = (char *)array->references + header;
    array->offset = 0;
    array_set_contiguous(array);
    return true;
}

Array array_share(const Array *array)
{
    if (array->references)
        ++*array->references;
    return *array;
}

void array_release(Array *array)
{
    if (array->references && --*array->references == 0)
        free(array->references);
    *array = (Array){0};
}

/* Each width has its own case so that the compiler makes the copy one move. */
static void copy_element(void *to, const void *from, int bytes)
{
    switch (bytes) {
    case sizeof(uint64_t):
        memcpy(to, from, sizeof(uint64_t));
        break;
    case sizeof(uint32_t):
        memcpy(to, from, sizeof(uint32_t));
        break;
    case sizeof(uint16_t):
        memcpy(to, from, sizeof(uint16_t));
        break;
    default:
        memcpy(to, from, sizeof(uint8_t));
    }
}

Number array_get(const Array *array, int64_t offset)
{
    int bytes = dtype_bytes(array->dtype);
    uint64_t bits = 0;
    copy_element(&bits, array->memory + offset * bytes, bytes);
    return number_from_bits(bits, array->dtype);
}

void array_set(const Array *array, int64_t offset, Number value)
{
    int bytes = dtype_bytes(array->dtype);
    uint64_t bits = number_bits(value, array->dtype);
    copy_element(array->memory + offset * bytes, &bits, bytes);
}

void array_copy(const Array *to, const Array *from)
{
    int bytes = dtype_bytes(to->dtype);
    Cursor target = cursor_start(to);
    Cursor source = cursor_start(from);
    for (int64_t left = array_elements(to); left > 0; left--)
        copy_element(to->memory + cursor_next(&target) * bytes, from->memory + cursor_next(&source) * bytes,
                     bytes);
}

Array array_window(const Array *array, int axis, int64_t start, int64_t length, int64_t step)
{
    Array window = *array;
    window.sizes[axis] = length;
    if (length > 0)
        window.offset += start * array->strides[axis];
    if (length > 1)
        window.strides[axis] *= step;
    return window;
}

Cursor cursor_start(const Array *array)
{
    return (Cursor){.array = array, .offset = array->offset};
}

int64_t cursor_next(Cursor *cursor)
{
    const Array *array = cursor->array;
    int64_t current = cursor->offset;
    for (int axis = array->rank - 1; axis >= 0; axis--) {
        cursor->offset += array->strides[axis];
        if (++cursor->index[axis] < array->sizes[axis])
            break;
        cursor->offset -= array->sizes[axis] * array->strides[axis];
        cursor->index[axis] = 0;
    }
    return current;
}

Number cursor_read(Cursor *cursor)
{
    return array_get(cursor->array, cursor_next(cursor));
}

void cursor_write(Cursor *cursor, Number value)
{
    array_set(cursor->array, cursor_next(cursor), value);
}
