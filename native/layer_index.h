/* The index of an overlaybd (LSMT) layer, in its on-disk form. An index belongs to one thread.
 *
 * Here and in the rest of the engine, offsets and lengths are bytes and an int result is 0 or -errno. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SECTOR_BYTES = 512,
    BLOCK_BYTES = 4096, /* the unit that we allocate and compare in, and the size of a layer's header */
};

struct index_entry {
    uint64_t range;    /* in sectors: offset on the disk (50 bits), then length (14) */
    uint64_t position; /* in sectors: offset in the file (55 bits); then zeroed (1) and tag (8) */
};

/* An entry, decoded. */
struct mapping {
    uint64_t offset;
    uint64_t length;
    uint64_t file_offset;
    bool zeroed;
};

struct layer_index {
    struct index_entry *entries;
    size_t count;
    size_t capacity;
    uint64_t data_end; /* where the layer's data stops and its index belongs */
};

/* False for padding, which maps nothing. */
bool index_decode(const struct index_entry *entry, struct mapping *mapping);

/* Add a mapping that lies after all the others, joining and splitting as the entry's fields allow. */
int index_append(struct layer_index *index, struct mapping mapping);

void index_free(struct layer_index *index);
