#include "tests/runtime/allocations.h"

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

Allocations allocations;

static bool is_refused(void)
{
    bool refuses = allocations.until_failure == 1;
    if (allocations.until_failure)
        allocations.until_failure--;
    if (refuses)
        errno = ENOMEM;
    allocations.made += !refuses;
    return refuses;
}

/* NOLINTBEGIN(readability-identifier-naming) */
#define WRAP(type, name, parameters, arguments, refusal, is_new) \
    type __real_##name parameters, __wrap_##name parameters;     \
    type __wrap_##name parameters                                \
    {                                                            \
        if (is_refused())                                        \
            return refusal;                                      \
        allocations.live += (is_new);                            \
        return __real_##name arguments;                          \
    }

typedef void *Pointer;
WRAP(Pointer, malloc, (size_t bytes), (bytes), NULL, true)
WRAP(Pointer, calloc, (size_t count, size_t bytes), (count, bytes), NULL, true)
WRAP(Pointer, realloc, (void *old, size_t bytes), (old, bytes), NULL, !old)
WRAP(Pointer, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes), NULL, true)
WRAP(Pointer, strdup, (const char *text), (text), NULL, true)
WRAP(int, posix_memalign, (void **made, size_t alignment, size_t bytes), (made, alignment, bytes), ENOMEM,
     true)

void __real_free(void *made), __wrap_free(void *made);
void __wrap_free(void *made)
{
    allocations.live -= made != NULL;
    __real_free(made);
}
/* NOLINTEND(readability-identifier-naming) */
