#include "ir/base/map.h"

#include <stdbool.h>
#include <string.h>

struct MapSlot {
    union {
        const void *outside;
        char inside[sizeof(void *)];
    } key; /* inside when it fits */
    const void *value;
    uint32_t size;
    uint32_t hash; /* 0 in an empty slot */
};

uint64_t hash_combine(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
    return hash ^ (hash >> 29);
}

uint64_t hash_bytes(const void *data, size_t size)
{
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, size - at < sizeof word ? size - at : sizeof word);
        hash = hash_combine(hash, word);
    }
    return hash;
}

static uint32_t hash_key(const void *key, size_t size)
{
    return (uint32_t)(hash_bytes(key, size) >> 32) | 1U << 31;
}

static bool holds(const MapSlot *slot, const void *key, size_t size, uint32_t hash)
{
    if (slot->hash != hash || slot->size != size)
        return false;
    return !size || !memcmp(size <= sizeof slot->key ? slot->key.inside : slot->key.outside, key, size);
}

static MapSlot *find(const Map *map, const void *key, size_t size, uint32_t hash)
{
    for (uint32_t at = hash;; at++) {
        MapSlot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->hash || holds(slot, key, size, hash))
            return slot;
    }
}

static void grow(Arena *arena, Map *map)
{
    uint32_t capacity = map->capacity ? 2 * map->capacity : 8;
    MapSlot *slots = NEW_ARRAY(arena, MapSlot, capacity);
    for (uint32_t i = 0; i < map->capacity; i++) {
        uint32_t at = map->slots[i].hash;
        if (!at)
            continue;
        while (slots[at & (capacity - 1)].hash)
            at++;
        slots[at & (capacity - 1)] = map->slots[i];
    }
    map->slots = slots;
    map->capacity = capacity;
}

void *map_get_bytes(const Map *map, const void *key, size_t size)
{
    return map->count ? (void *)find(map, key, size, hash_key(key, size))->value : NULL;
}

void map_put_bytes(Arena *arena, Map *map, const void *key, size_t size, const void *value)
{
    if (4 * (map->count + 1) > 3 * map->capacity)
        grow(arena, map);
    uint32_t hash = hash_key(key, size);
    MapSlot *slot = find(map, key, size, hash);
    if (!slot->hash) {
        if (size > sizeof slot->key)
            slot->key.outside = arena_copy(arena, key, size);
        else if (size)
            memcpy(slot->key.inside, key, size);
        slot->size = (uint32_t)size;
        slot->hash = hash;
        map->count++;
    }
    slot->value = value;
}

void *map_get(const Map *map, const void *key)
{
    return map_get_bytes(map, (const void *)&key, sizeof key);
}

void map_put(Arena *arena, Map *map, const void *key, const void *value)
{
    map_put_bytes(arena, map, (const void *)&key, sizeof key, value);
}

void *map_get_string(const Map *map, const char *key)
{
    return map_get_bytes(map, key, strlen(key));
}

void map_put_string(Arena *arena, Map *map, const char *key, const void *value)
{
    map_put_bytes(arena, map, key, strlen(key), value);
}
