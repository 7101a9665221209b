/* Reads a sealed layer's bytes: from a local file, or from a folder of cached chunks of a remote one.
 *
 * A chunk is a file named by its number. It appears whole and never changes, but may be deleted at any
 * moment. Any thread may read. The owner keeps all that the fields point to until the last read ends. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    CACHE_CHUNK_BYTES = 262144
};

struct layer_file {
    int fd; /* the file, or the folder */

    /* NULL for a local file. May take long. Returns a descriptor of the chunk, which we close, or -errno. */
    int (*fetch)(void *context, uint64_t chunk);
    void *context;
    uint8_t *was_read; /* one a chunk, for the cache's eviction to look at and clear */
};

enum read_mode {
    READ_AND_CACHE,
    READ_AND_DROP, /* the bytes do not stay in a local file's page cache */
    READ_NOWAIT,   /* -EAGAIN for whatever might wait, and for any failure */
};

int layer_file_read(const struct layer_file *file, void *buffer, size_t length, uint64_t offset,
                    enum read_mode mode);
