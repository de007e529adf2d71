/* Packs temporaries into one workspace by their live ranges and actual sizes, and remembers the result. */
#include "runtime/layout.h"

#include "runtime/error.h"
#include "runtime/sizes.h"

#include <stdlib.h>
#include <string.h>

TgStatus tg_reserve(int64_t *end, int64_t bytes, TgError *error)
{
    if (bytes < 0 || bytes > INT64_MAX - TG_ALLOCATION_ALIGNMENT - *end)
        return TG_FAIL(error, TG_ERROR_MEMORY,
                       "with these dims the workspace's size does not fit in 64 bits");
    *end += (bytes + TG_ALLOCATION_ALIGNMENT - 1) / TG_ALLOCATION_ALIGNMENT * TG_ALLOCATION_ALIGNMENT;
    return TG_OK;
}

static const TgBuffer *temporary(const TgImage *image, const TgEntry *entry, int64_t index)
{
    return tg_buffer(image, tg_index_at(image, entry->temporaries, (uint32_t)index));
}

/* Temporaries come in the order of their first steps, and each takes the lowest gap that holds it.
 * `live` lists those that still occupy memory, by rising offset. */
static TgStatus pack(const TgImage *image, const TgEntry *entry, TgLayout *layout, int64_t *live,
                     TgError *error)
{
    size_t live_count = 0;
    layout->workspace_bytes = 0;
    for (uint32_t i = 0; i < entry->temporaries.count; i++) {
        const TgBuffer *buffer = temporary(image, entry, i);
        size_t kept = 0;
        for (size_t j = 0; j < live_count; j++)
            if (temporary(image, entry, live[j])->last_step >= buffer->first_step)
                live[kept++] = live[j];
        int64_t bytes = layout->sizes[buffer->bytes];
        int64_t offset = 0;
        size_t place = 0;
        for (; place < kept && layout->offsets[live[place]] - offset < bytes; place++) {
            offset = layout->offsets[live[place]];
            TG_TRY(tg_reserve(&offset, layout->sizes[temporary(image, entry, live[place])->bytes], error));
        }
        memmove(&live[place + 1], &live[place], (kept - place) * sizeof *live);
        live[place] = i;
        live_count = kept + 1;
        layout->offsets[i] = offset;
        TG_TRY(tg_reserve(&offset, bytes, error));
        if (offset > layout->workspace_bytes)
            layout->workspace_bytes = offset;
    }
    return TG_OK;
}

static void survey(const TgImage *image, const TgEntry *entry, TgLayout *layout)
{
    layout->has_control = layout->has_collectives = layout->has_governed_collectives = false;
    for (int64_t i = 0, last_governed = TG_NONE; i < entry->steps.count; i++) {
        const TgStep *step = tg_step(image, entry, i);
        if (tg_step_governs(step) && i > last_governed)
            last_governed = i + step->length;
        layout->has_control |= tg_step_governs(step);
        layout->has_collectives |= tg_step_communicates(step);
        layout->has_governed_collectives |= tg_step_communicates(step) && i <= last_governed;
    }
}

static TgStatus make(TgLayout *layout, const TgDevice *device, const TgEntry *entry, const TgTensor *inputs,
                     TgError *error)
{
    const TgImage *image = device->program->image;
    size_t buffers = image->buffers.count;
    layout->entry = NULL;
    if (!layout->dims)
        layout->dims = calloc(1 + image->dims.count + image->sizes.count + 2 * buffers, sizeof *layout->dims);
    if (!layout->dims)
        return TG_NO_MEMORY(error);
    layout->sizes = layout->dims + image->dims.count;
    layout->offsets = layout->sizes + image->sizes.count;
    for (uint32_t i = 0; i < image->dims.count; i++)
        layout->dims[i] = TG_UNKNOWN;
    TG_TRY(tg_solve_dims(image, entry, inputs, layout->dims, error));
    TG_TRY(tg_evaluate_sizes(image, layout->dims, device->processors, device->rank, layout->sizes, error));
    TG_TRY(pack(image, entry, layout, layout->offsets + buffers, error));
    survey(image, entry, layout);
    layout->entry = entry;
    return TG_OK;
}

bool tg_layout_has_shape(const TgImage *image, const TgLayout *layout, const TgBuffer *buffer,
                         const TgTensor *tensor)
{
    if (tensor->ndim != (int)buffer->shape.count)
        return false;
    for (int axis = 0; axis < tensor->ndim; axis++)
        if (tensor->shape[axis] != layout->sizes[tg_index_at(image, buffer->shape, axis)])
            return false;
    return true;
}

static bool serves(const TgImage *image, const TgLayout *layout, const TgEntry *entry, const TgTensor *inputs)
{
    if (layout->entry != entry)
        return false;
    for (uint32_t i = 0; i < entry->inputs.count; i++)
        if (!tg_layout_has_shape(image, layout, tg_buffer(image, tg_index_at(image, entry->inputs, i)),
                                 &inputs[i]))
            return false;
    return true;
}

TgStatus tg_layout_find(TgLayoutCache *cache, const TgDevice *device, const TgEntry *entry,
                        const TgTensor *inputs, const TgLayout **layout, TgError *error)
{
    TgLayout *found = NULL;
    TgLayout *oldest = &cache->layouts[0];
    for (int i = 0; i < TG_CACHED_LAYOUTS && !found; i++) {
        if (serves(device->program->image, &cache->layouts[i], entry, inputs))
            found = &cache->layouts[i];
        if (cache->layouts[i].last_use < oldest->last_use)
            oldest = &cache->layouts[i];
    }
    if (!found) {
        found = oldest;
        TG_TRY(make(found, device, entry, inputs, error));
    }
    found->last_use = ++cache->clock;
    *layout = found;
    return TG_OK;
}

void tg_layout_cache_free(TgLayoutCache *cache)
{
    for (int i = 0; i < TG_CACHED_LAYOUTS; i++)
        free(cache->layouts[i].dims);
}
