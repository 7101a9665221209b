/* Sealed layers, merged into one sorted table, so that a read costs the same at any depth.
 *
 * A stack never changes, so any number of threads and disks may share it. It borrows the layers'
 * files: the caller keeps them until stack_free. */
#pragma once
#include "layer_file.h"
#include "layer_index.h"

struct extent {
    uint64_t offset;
    uint64_t file_offset;
    struct layer_file *file; /* NULL reads as zeros */
    uint32_t length;
};

struct layer_stack {
    size_t count;
    struct extent *extents;
};

/* Fill `merged` with `below` (left as it is) under one more layer. The index is not trusted: -EBADMSG
 * unless it is sorted, stays within `virtual_size` and points only between the header and data_end.
 * What `below` has past `virtual_size` is left out. */
int stack_push(const struct layer_stack *below, struct layer_file *file, const struct layer_index *index,
               uint64_t virtual_size, struct layer_stack *merged);

/* What no layer maps reads as zeros. */
int stack_read(const struct layer_stack *stack, void *buffer, size_t length, uint64_t offset,
               enum read_mode mode);

/* Every extent, one after another, into a buffer as long as all of them. */
int stack_read_extents(const struct layer_stack *stack, void *buffer, enum read_mode mode);

void stack_free(struct layer_stack *stack);
