/* The writable layer: the data section of an LSMT file, and a block map that becomes its index.
 *
 * A block gets the next free slot of the file at its first write and keeps it for good, so the file never
 * outgrows the disk and is sealed without copying. The map has one 32-bit entry a block, and two copies:
 *
 *   live   written before a write is acknowledged. It outlasts the process but not the host, so it may
 *          name data that never reached the disk: keep it on a tmpfs, which forgets it at a reboot.
 *   saved  written by a flush, after the data that it names is durable.
 *
 * Reads and flushes are safe at any time. The caller serialises writes and discards. The descriptors
 * are borrowed. */
#pragma once
#include "layer_index.h"

struct upper;

struct upper_files {
    int data_fd;
    int live_map_fd;
    int saved_map_fd;
    int folder_fd; /* holds the data and the saved map; the first flush makes their names durable */
};

/* Load the live map: empty for a new layer, a copy of the saved one after a power loss. */
int upper_open(const struct upper_files *files, uint64_t size, struct upper **upper);
void upper_close(struct upper *upper);

/* Describe the longest run from `offset`, up to `length`, that is all unmapped, all zeroed or contiguous
 * in the file. False if it is unmapped. A run that is not zeroed lies in `*fd`. */
bool upper_locate(const struct upper *upper, uint64_t offset, uint64_t length, struct mapping *run, int *fd);

/* Whole blocks only. NULL `data` discards them, after which they read as zeros. */
int upper_write(struct upper *upper, const void *data, uint64_t length, uint64_t offset);

/* Make every acknowledged write durable. Once the kernel has reported lost data, this fails for good. */
int upper_flush(struct upper *upper);

bool upper_is_empty(const struct upper *upper);

/* The index to seal it with. Call when it takes no more writes; free `index` whatever the result. */
int upper_index(const struct upper *upper, struct layer_index *index);
