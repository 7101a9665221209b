#include "layer_index.h"

#include "file_io.h"

#include <errno.h>
#include <stdlib.h>

#define OFFSET_BITS 50
#define POSITION_BITS 55
#define MASK(bits) ((1ULL << (bits)) - 1)
#define PADDING_OFFSET MASK(OFFSET_BITS)
/* The most that 14 bits of sectors hold, rounded down so that entries split between blocks. */
#define MAX_ENTRY_BYTES (MASK(14) * SECTOR_BYTES / BLOCK_BYTES * BLOCK_BYTES)

bool index_decode(const struct index_entry *entry, struct mapping *mapping)
{
    *mapping = (struct mapping){
        .offset = (entry->range & MASK(OFFSET_BITS)) * SECTOR_BYTES,
        .length = (entry->range >> OFFSET_BITS) * SECTOR_BYTES,
        .file_offset = (entry->position & MASK(POSITION_BITS)) * SECTOR_BYTES,
        .zeroed = entry->position >> POSITION_BITS & 1,
    };
    return (entry->range & MASK(OFFSET_BITS)) != PADDING_OFFSET && mapping->length > 0;
}

static struct index_entry encode(struct mapping mapping)
{
    /* Upstream wants even a zeroed entry to point into the data section. */
    uint64_t file_offset = mapping.zeroed ? BLOCK_BYTES : mapping.file_offset;
    return (struct index_entry){
        .range = mapping.offset / SECTOR_BYTES | mapping.length / SECTOR_BYTES << OFFSET_BITS,
        .position = file_offset / SECTOR_BYTES | (uint64_t)mapping.zeroed << POSITION_BITS,
    };
}

static bool continues(struct mapping first, struct mapping second)
{
    return first.offset + first.length == second.offset && first.zeroed == second.zeroed &&
           (first.zeroed || first.file_offset + first.length == second.file_offset);
}

static int make_room(struct layer_index *index)
{
    if (index->count < index->capacity)
        return 0;
    size_t capacity = index->capacity ? 2 * index->capacity : 256;
    struct index_entry *entries = reallocarray(index->entries, capacity, sizeof *entries);
    if (!entries)
        return -ENOMEM;
    index->entries = entries;
    index->capacity = capacity;
    return 0;
}

int index_append(struct layer_index *index, struct mapping mapping)
{
    struct mapping last;
    if (index->count && index_decode(&index->entries[index->count - 1], &last) && continues(last, mapping)) {
        last.length += mapping.length;
        mapping = last;
        index->count--;
    }
    while (mapping.length) {
        if (make_room(index))
            return -ENOMEM;
        struct mapping piece = mapping;
        piece.length = min_u64(mapping.length, MAX_ENTRY_BYTES);
        index->entries[index->count++] = encode(piece);
        mapping.offset += piece.length;
        mapping.file_offset += piece.length;
        mapping.length -= piece.length;
    }
    return 0;
}

void index_free(struct layer_index *index)
{
    free(index->entries);
    *index = (struct layer_index){0};
}
