/* Counts the program's own allocations, and fails one. The linker's --wrap puts these before the C library's.
 */
#ifndef TG_TESTS_RUNTIME_ALLOCATIONS_H
#define TG_TESTS_RUNTIME_ALLOCATIONS_H

#include <stdatomic.h>

typedef struct {
    long until_failure; /* unless 0, counts down, and the allocation that ends it fails */
    atomic_long made, live;
} Allocations;

extern Allocations allocations;

#endif
