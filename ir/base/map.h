/* Hash maps in an arena. A zeroed one is empty. None can be iterated, so no output depends on an address. */
#ifndef TG_IR_BASE_MAP_H
#define TG_IR_BASE_MAP_H

#include <stdint.h>

#include "ir/base/arena.h"

typedef struct MapSlot MapSlot;

/* Keys are strings of bytes, which the map copies. A missing key reads as NULL. */
typedef struct {
    MapSlot *slots;
    uint32_t count, capacity;
} Map;

void *map_get_bytes(const Map *map, const void *key, size_t size);
void map_put_bytes(Arena *arena, Map *map, const void *key, size_t size, const void *value);

/* Keyed by an address. */
void *map_get(const Map *map, const void *key);
void map_put(Arena *arena, Map *map, const void *key, const void *value);

/* Keyed by text. */
void *map_get_string(const Map *map, const char *key);
void map_put_string(Arena *arena, Map *map, const char *key, const void *value);

uint64_t hash_bytes(const void *data, size_t size);
uint64_t hash_combine(uint64_t hash, uint64_t word);

#endif
