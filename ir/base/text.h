/* A growing string of bytes, always followed by a NUL. Start one as `Text text = {.arena = arena}`. */
#ifndef TG_IR_BASE_TEXT_H
#define TG_IR_BASE_TEXT_H

#include "ir/base/arena.h"

typedef struct {
    Arena *arena;
    char *data;
    size_t length, capacity;
} Text;

void text_append(Text *text, const void *data, size_t size);
void text_puts(Text *text, const char *string);
void text_printf(Text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *text_string(const Text *text);

#endif
