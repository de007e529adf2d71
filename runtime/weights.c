/* Compares a checkpoint with what a program declares, and says all that is missing in one message. */
#include "runtime/error.h"
#include "runtime/model.h"
#include "runtime/ranks/collective.h"
#include "runtime/sizes.h"

#include <string.h>

enum { MOST_LISTED = 12, MOST_EDITS = 2, LONGEST_COMPARED = 255 };

/* Whether `name` is `tail` after a prefix that ends in a dot, as "transformer.wte" is for "wte". */
static bool has_prefix(const char *name, const char *tail)
{
    size_t length = strlen(name), tail_length = strlen(tail);
    return length > tail_length && name[length - tail_length - 1] == '.' &&
           strcmp(name + length - tail_length, tail) == 0;
}

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Levenshtein's distance, or more than MOST_EDITS where that is plain without counting. */
static size_t edits(const char *a, const char *b)
{
    size_t rows = strlen(a), columns = strlen(b);
    if (columns > LONGEST_COMPARED || rows > columns + MOST_EDITS || columns > rows + MOST_EDITS)
        return MOST_EDITS + 1;
    size_t row[LONGEST_COMPARED + 1];
    for (size_t j = 0; j <= columns; j++)
        row[j] = j;
    for (size_t i = 1; i <= rows; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= columns; j++) {
            size_t replaced = diagonal + (a[i - 1] != b[j - 1]);
            diagonal = row[j];
            row[j] = least(replaced, least(row[j], row[j - 1]) + 1);
        }
    }
    return row[columns];
}

static bool is_declared(const TgImage *image, const char *name)
{
    for (uint32_t i = 0; i < image->buffers.count; i++) {
        const TgBuffer *buffer = tg_buffer(image, i);
        bool has_key = buffer->kind == TG_BUFFER_WEIGHT || buffer->kind == TG_BUFFER_STATE;
        if (has_key && strcmp(tg_string(image, buffer->name), name) == 0)
            return true;
    }
    return false;
}

const char *tg_near_match(const TgImage *image, const TgArchive *archive, const char *name, size_t most_edits)
{
    const char *best = NULL;
    size_t best_edits = least(most_edits, strlen(name) / 2) + 1;
    for (size_t i = 0; i < archive->count; i++) {
        const char *other = archive->items[i].name;
        bool is_moved = has_prefix(other, name) || has_prefix(name, other);
        size_t distance = is_moved ? 0 : most_edits ? edits(name, other) : 1;
        if (distance < best_edits && !is_declared(image, other)) {
            best = other;
            best_edits = distance;
        }
    }
    return best;
}

static TgStatus check_missing(const TgImage *image, const TgWeightSource *source, TgError *error)
{
    int missing = 0;
    TgError list = {{0}};
    for (uint32_t i = 0; i < image->buffers.count; i++) {
        const TgBuffer *buffer = tg_buffer(image, i);
        const char *name = tg_string(image, buffer->name);
        if (buffer->kind != TG_BUFFER_WEIGHT || tg_archive_find(source->archive, name) ||
            ++missing > MOST_LISTED)
            continue;
        tg_say_more(&list, "\n  %s: %s", name, tg_string(image, buffer->type));
        const char *near = tg_near_match(image, source->archive, name, MOST_EDITS);
        if (near)
            tg_say_more(&list, " (found '%s')", near);
    }
    if (missing == 0)
        return TG_OK;
    if (missing > MOST_LISTED)
        tg_say_more(&list, "\n  and %d more", missing - MOST_LISTED);
    return TG_FAIL(error, TG_ERROR_ARGUMENT, "%d %s missing%s%s:%s", missing,
                   missing == 1 ? "weight is" : "weights are",
                   source->origin ? " from " : ", as no checkpoint was given",
                   source->origin ? source->origin : "", list.message);
}

TgStatus tg_check_weights(const TgImage *image, const TgWeightSource *source, TgError *error)
{
    if (!source->invent)
        TG_TRY(check_missing(image, source, error));
    for (uint32_t i = 0; i < image->buffers.count; i++) {
        const TgBuffer *buffer = tg_buffer(image, i);
        if (buffer->kind != TG_BUFFER_WEIGHT && buffer->kind != TG_BUFFER_STATE)
            continue;
        const TgTensor *given = tg_archive_find(source->archive, tg_string(image, buffer->name));
        if (!given)
            continue;
        if (!tg_element_converts(given->element, buffer->dtype))
            return tg_fail_mismatch(image, buffer, given, NULL, error);
        TgTensor part = *given;
        TG_TRY(tg_take_shard(image, buffer, 0, &part, error));
        TG_TRY(tg_check_shape(image, buffer, &part, NULL, error));
    }
    return TG_OK;
}
