#include "ir/base/utf8.h"

#include <string.h>

const char *utf8_after_mark(const char *text)
{
    static const char MARK[] = "\xef\xbb\xbf";
    if (strncmp(text, "\xff\xfe", 2) == 0 || strncmp(text, "\xfe\xff", 2) == 0)
        return NULL;
    return strncmp(text, MARK, strlen(MARK)) ? text : text + strlen(MARK);
}

enum { CONTINUATION_MASK = 0xc0, CONTINUATION = 0x80, PAYLOAD_BITS = 6, LONGEST = 4, LOW_BITS = 0x7f };
enum { FIRST_SURROGATE = 0xd800, LAST_SURROGATE = 0xdfff, LAST_CODE = 0x10ffff };

int32_t utf8_next(const char **text)
{
    static const int32_t LEAST_OF_LENGTH[LONGEST + 1] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)(*text)++;
    int length = 0;
    while (bytes[0] & CONTINUATION >> length)
        length++;
    if (length == 1 || length > LONGEST)
        return -1;
    int32_t code = bytes[0] & LOW_BITS >> length;
    for (int i = 1; i < length; i++) {
        if ((bytes[i] & CONTINUATION_MASK) != CONTINUATION)
            return -1;
        code = code << PAYLOAD_BITS | (bytes[i] & ~CONTINUATION_MASK);
    }
    if (code < LEAST_OF_LENGTH[length] || code > LAST_CODE ||
        (code >= FIRST_SURROGATE && code <= LAST_SURROGATE))
        return -1;
    *text += length ? length - 1 : 0;
    return code;
}
