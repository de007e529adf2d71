/* Reads a whole file, or a pipe to its end. */
#ifndef TG_IR_BASE_FILE_H
#define TG_IR_BASE_FILE_H

#include <stdbool.h>

#include "ir/base/text.h"

/* Appends to `text`, and stops soon after that has grown past `limit`. Leaves errno set if it fails. */
bool file_read(Text *text, const char *path, size_t limit);

/* `wanted` has its dot, and case does not matter. */
bool path_has_extension(const char *path, const char *wanted);

#endif
