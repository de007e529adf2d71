/* UTF-8. */
#ifndef TG_IR_BASE_UTF8_H
#define TG_IR_BASE_UTF8_H

#include <stdint.h>

/* The code point of the character at `*text`, which moves past it. For a byte that begins none: -1, and it
 * moves one byte. */
int32_t utf8_next(const char **text);

/* Skips a byte order mark. Returns NULL if it is that of UTF-16. */
const char *utf8_after_mark(const char *text);

#endif
