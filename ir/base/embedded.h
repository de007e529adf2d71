/* Files that the build puts inside the compiler, with cmake/embed.cmake. */
#ifndef TG_IR_BASE_EMBEDDED_H
#define TG_IR_BASE_EMBEDDED_H

#include <stddef.h>

/* An array of these ends with a NULL name. A NUL follows the data. */
typedef struct {
    const char *name;
    const char *data;
    size_t size;
} EmbeddedFile;

#endif
