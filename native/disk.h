/* A disk or memory image as the front ends serve it: sealed layers under zero or more upper layers.
 *
 * Writes go to the last upper layer, and a disk with none is read-only. The ones before it were switched
 * away from by a capture and wait to be sealed. Every call is safe from any thread, except that disk_close
 * must be the last. Stacks and upper layers are borrowed until disk_set_layers replaces them. */
#pragma once
#include "layer_stack.h"
#include "upper_layer.h"

struct disk;

/* NULL when out of memory. `uncached` suits an image whose reader keeps its own page cache. */
struct disk *disk_open(uint64_t size, const struct layer_stack *sealed, bool uncached);
void disk_close(struct disk *disk);

/* Waits for requests under way, so no write reaches a replaced upper layer after this returns. */
int disk_set_layers(struct disk *disk, const struct layer_stack *sealed, struct upper *const *uppers,
                    size_t count);

uint64_t disk_size(const struct disk *disk);

/* Any alignment. A range that leaves the disk is -EINVAL. */
int disk_read(struct disk *disk, void *buffer, uint64_t length, uint64_t offset);
int disk_write(struct disk *disk, const void *data, uint64_t length, uint64_t offset);
int disk_discard(struct disk *disk, uint64_t length, uint64_t offset);
int disk_flush(struct disk *disk);
int disk_flush_for_guest(struct disk *disk); /* the same, but its failure counts below */

/* For a thread that must not wait. False if it would have to, or if the read fails: disk_read knows why. */
bool disk_read_at_once(struct disk *disk, void *buffer, uint64_t length, uint64_t offset);

enum disk_failure {
    DISK_READ_FAILED = 1,
    DISK_WRITE_FAILED = 2
};

/* The kinds of request that the host has failed since the last call. One that was itself wrong does not
 * count. */
unsigned disk_take_failures(struct disk *disk);

/* Whether it has been read or changed since the last call. */
bool disk_was_used(struct disk *disk);
