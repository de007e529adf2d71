#include "ir/base/text.h"

#include <stdio.h>
#include <string.h>

/* Lengthens the text and returns where the new bytes go. */
static char *extend(Text *text, size_t size)
{
    if (text->length + size >= text->capacity) {
        text->capacity = 2 * (text->length + size) + 16;
        char *larger = arena_alloc(text->arena, text->capacity);
        if (text->length)
            memcpy(larger, text->data, text->length);
        text->data = larger;
    }
    text->length += size;
    text->data[text->length] = '\0';
    return text->data + text->length - size;
}

void text_append(Text *text, const void *data, size_t size)
{
    if (size)
        memcpy(extend(text, size), data, size);
}

void text_puts(Text *text, const char *string)
{
    text_append(text, string, strlen(string));
}

void text_printf(Text *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    va_start(arguments, format);
    vsnprintf(extend(text, size), size + 1, format, arguments);
    va_end(arguments);
}

const char *text_string(const Text *text)
{
    return text->data ? text->data : "";
}
