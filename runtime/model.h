/* A program with its weights on a device. */
#ifndef TG_RUNTIME_MODEL_H
#define TG_RUNTIME_MODEL_H

#include "runtime/device.h"
#include "runtime/files/archive.h"
#include "runtime/image.h"

/* Where a buffer is, and whether it must be released with its holder. */
typedef struct {
    void *address;
    bool is_owned;
} TgSlot;

struct TgModel {
    const TgImage *image;
    TgDevice *device;
    TgWorld *world;       /* NULL if the program has one rank */
    const TgHooks *hooks; /* may be NULL */
    TgSlot *slots;        /* for each buffer: weights, derived weights, and the first values of state */
};

/* Writes the elements of a contiguous host tensor. */
typedef void (*TgInventor)(const void *user, const char *name, const TgTensor *tensor);

/* Both write the device's part of a whole tensor, given or made up, to the buffer's `address`. */
TgStatus tg_fill_buffer(TgDevice *device, const TgBuffer *buffer, void *address, const TgTensor *whole,
                        TgError *error);
TgStatus tg_invent_buffer(TgDevice *device, const TgBuffer *buffer, void *address, const int64_t *dims,
                          TgInventor invent, const void *user, TgError *error);

typedef struct {
    const TgArchive *archive;
    const char *origin; /* names the archive in messages; NULL if none was given */
    bool may_borrow;
    TgInventor invent; /* unless NULL, makes up the weights that the archive lacks */
    const void *user;
    void (*on_weight)(void *watcher, const TgBuffer *buffer); /* unless NULL, hears of each that was copied */
    void *watcher;
} TgWeightSource;

TgStatus tg_model_open(const TgProgram *program, TgPlace place, const TgWeightSource *source,
                       const TgHooks *hooks, TgModel **model, TgError *error);

/* The part of opening that needs the device entered. */
TgStatus tg_model_fill(TgModel *model, const TgWeightSource *source, TgError *error);

/* Frees the first values of state, once no context will be made or reset. */
void tg_model_drop_first_state(TgModel *model);

/* Tells any other ranks that this one stops, so that they do too. `cause` may be NULL. */
void tg_model_give_up(TgModel *model, const TgError *cause);

/* Checks that the source has every weight, and that what it has fits. Touches no device. */
TgStatus tg_check_weights(const TgImage *image, const TgWeightSource *source, TgError *error);

/* The name in the archive, of no use to the program, that is `name` but for a prefix or a few edits; or NULL.
 */
const char *tg_near_match(const TgImage *image, const TgArchive *archive, const char *name,
                          size_t most_edits);

/* Allocates a slot's memory, and releases it if the slot owns it. */
TgStatus tg_slot_allocate(TgSlot *slot, TgDevice *device, size_t bytes, TgError *error);
void tg_slot_release(TgSlot *slot, TgDevice *device);

#endif
