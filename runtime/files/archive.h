/* Tensors by name, as files or a caller supply them. */
#ifndef TG_RUNTIME_FILES_ARCHIVE_H
#define TG_RUNTIME_FILES_ARCHIVE_H

#include "runtime/tensor.h"

typedef struct {
    const char *name;
    TgTensor tensor;
} TgItem;

/* The contents of a file. */
typedef struct TgFile {
    char *data;
    size_t bytes;
    bool is_mapped;
    struct TgFile *next;
} TgFile;

/* How far a training run has come: the steps that are done, and where in the data the next batch starts. */
typedef struct {
    int64_t step, row;
} TgProgress;

/* Their keys in a checkpoint's metadata. */
#define TG_STEP_KEY "tg.step"
#define TG_ROW_KEY "tg.row"

/* Of what a file that an executable writes means. A file without one is of version 1. */
#define TG_VERSION_KEY "tg.version"
enum { TG_FILE_VERSION = 1 };

/* Starts as zeros. It owns its names, and the files that its tensors lie in. */
typedef struct {
    TgItem *items;
    size_t count, capacity;
    size_t *table; /* twice `capacity` slots, each 0 or one more than an index into `items` */
    TgFile *files;
    TgProgress progress; /* as the last .safetensors file notes it; -1 for what that lacks */
} TgArchive;

/* Replaces any tensor of that name. */
TgStatus tg_archive_add(TgArchive *archive, const char *name, const TgTensor *tensor, TgError *error);

/* NULL if there is none. The result lasts until the next addition. */
const TgTensor *tg_archive_find(const TgArchive *archive, const char *name);

TgStatus tg_archive_open_file(TgArchive *archive, const char *path, const TgFile **file, TgError *error);
void tg_archive_free(TgArchive *archive);

uint64_t tg_hash_name(const char *name);

/* Adds the tensors of a .safetensors file, an index of shards, or a folder that holds either. */
TgStatus tg_read_checkpoint(TgArchive *archive, const char *path, TgError *error);

/* Adds the tensor of a .npy file under `name`. If the file is a checkpoint, it adds that one's tensor of this
 * name, or its only one. */
TgStatus tg_read_tensor(TgArchive *archive, const char *name, const char *path, TgError *error);

#endif
