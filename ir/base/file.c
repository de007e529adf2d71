#include "ir/base/file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { BLOCK_BYTES = 1 << 16 };

bool path_has_extension(const char *path, const char *wanted)
{
    const char *extension = strrchr(path, '.');
    return extension && strcasecmp(extension, wanted) == 0;
}

bool file_read(Text *text, const char *path, size_t limit)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return false;
    char block[BLOCK_BYTES];
    while (text->length <= limit && !feof(file) && !ferror(file))
        text_append(text, block, fread(block, 1, sizeof block, file));
    int error = ferror(file) ? errno : 0;
    fclose(file);
    errno = error;
    return !error;
}
