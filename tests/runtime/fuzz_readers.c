/* A libFuzzer target for the readers of tensor files. docs/running.md shows how to build and run it. */
#include "runtime/files/formats.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A real file is slow, so only some sizes get one. */
enum { MOST_READ = 4096, SIZES_PER_FILE = 8 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Reads the first and the last elements as every type that they convert to. */
static void read_tensors(const TgArchive *archive)
{
    for (const TgItem *item = archive->items; archive->count && item < archive->items + archive->count;
         item++) {
        int64_t total = tg_tensor_elements(&item->tensor), count = total < MOST_READ ? total : MOST_READ;
        for (TgElement to = 0; to < TG_DTYPE_COUNT && count; to++) {
            char target[MOST_READ * TG_MAX_ELEMENT_BYTES];
            TgError error;
            for (int end = 0; end < 2 && tg_element_converts(item->tensor.element, to); end++)
                tg_tensor_read(&item->tensor, end * (total - count), count, to, target, &error);
        }
    }
}

/* The file is alone in its folder, so that an index of shards can name nothing but itself. */
static void read_as_a_file(TgArchive *archive, const uint8_t *data, size_t size)
{
    char folder[] = "/tmp/fuzz-readers-XXXXXX", path[sizeof folder + 2];
    if (!mkdtemp(folder))
        abort();
    snprintf(path, sizeof path, "%s/a", folder);
    FILE *file = fopen(path, "w");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0)
        abort();
    TgError error;
    tg_read_checkpoint(archive, path, &error);
    tg_read_tensor(archive, "x", path, &error);
    unlink(path);
    rmdir(folder);
}

/* The parsers also get the fuzzer's own memory, whose end the sanitizer knows as it doesn't a mapped file's.
 */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    TgFile file = {.data = (char *)data, .bytes = size};
    TgArchive archive = {0};
    TgTensor tensor;
    TgError error;
    if (size % SIZES_PER_FILE == 0)
        read_as_a_file(&archive, data, size);
    tg_parse_safetensors(&archive, &file, &error);
    if (tg_parse_npy(&tensor, &file, &error) == TG_OK)
        tg_archive_add(&archive, "npy", &tensor, &error);
    read_tensors(&archive);
    tg_archive_free(&archive);
    return 0;
}
