/* Growable arrays in an arena. A zeroed one is empty. */
#ifndef TG_IR_BASE_VEC_H
#define TG_IR_BASE_VEC_H

#include "ir/base/arena.h"

#define VEC(T)               \
    struct {                 \
        T *items;            \
        int count, capacity; \
    }

/* Returns `items`, or a larger copy when it is full. */
void *vec_reserve(Arena *arena, void *items, int count, int *capacity, size_t item_size)
    __attribute__((returns_nonnull));

/* The item is evaluated first, so computing it may push onto the same vector. */
#define VEC_PUSH(arena, vec, ...)                                                                     \
    do {                                                                                              \
        __typeof__(*(vec).items) pushed_ = (__VA_ARGS__);                                             \
        (vec).items = (__typeof__((vec).items))vec_reserve((arena), (void *)(vec).items, (vec).count, \
                                                           &(vec).capacity, sizeof pushed_);          \
        (vec).items[(vec).count++] = pushed_;                                                         \
    } while (0)

/* Declares `item`, a pointer to each element in turn. The vector must not grow meanwhile. */
#define VEC_EACH(item, vec) \
    for (__typeof__((vec).items + 0) item = (vec).items; item && item < (vec).items + (vec).count; item++)

#endif
