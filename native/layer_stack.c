#include "layer_stack.h"

#include "file_io.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static uint64_t extent_end(const struct extent *extent)
{
    return extent->offset + extent->length;
}

/* Append what `below` has in [start, end). `*next` is its first extent that may still matter. */
static void show_through(const struct layer_stack *below, size_t *next, uint64_t start, uint64_t end,
                         struct layer_stack *merged)
{
    for (; *next < below->count && below->extents[*next].offset < end; ++*next) {
        struct extent piece = below->extents[*next];
        uint64_t from = piece.offset > start ? piece.offset : start, to = min_u64(extent_end(&piece), end);
        if (from < to)
            merged->extents[merged->count++] = (struct extent){
                .offset = from,
                .file_offset = piece.file_offset + (from - piece.offset),
                .length = to - from,
                .file = piece.file,
            };
        if (extent_end(&piece) > end)
            break;
    }
}

static bool within_data(struct mapping mapping, uint64_t data_end)
{
    return mapping.file_offset >= BLOCK_BYTES && mapping.file_offset <= data_end &&
           mapping.length <= data_end - mapping.file_offset;
}

int stack_push(const struct layer_stack *below, struct layer_file *file, const struct layer_index *index,
               uint64_t virtual_size, struct layer_stack *merged)
{
    /* Each new entry may also split one old extent in two. */
    *merged = (struct layer_stack){
        .extents = reallocarray(NULL, below->count + 2 * index->count + 1, sizeof(struct extent)),
    };
    if (!merged->extents)
        return -ENOMEM;

    size_t next = 0;
    uint64_t covered = 0;
    for (size_t i = 0; i < index->count; i++) {
        struct mapping mapping;
        if (!index_decode(&index->entries[i], &mapping))
            continue;
        if (mapping.offset < covered || mapping.offset + mapping.length > virtual_size ||
            !(mapping.zeroed || within_data(mapping, index->data_end))) {
            stack_free(merged);
            return -EBADMSG;
        }
        show_through(below, &next, covered, mapping.offset, merged);
        merged->extents[merged->count++] = (struct extent){
            .offset = mapping.offset,
            .file_offset = mapping.file_offset,
            .length = mapping.length,
            .file = mapping.zeroed ? NULL : file,
        };
        covered = mapping.offset + mapping.length;
    }
    show_through(below, &next, covered, virtual_size, merged);
    return 0;
}

static size_t first_ending_after(const struct layer_stack *stack, uint64_t offset)
{
    size_t low = 0, high = stack->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (extent_end(&stack->extents[middle]) <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int stack_read(const struct layer_stack *stack, void *buffer, size_t length, uint64_t offset,
               enum read_mode mode)
{
    char *cursor = buffer;
    uint64_t end = offset + length;
    for (size_t i = first_ending_after(stack, offset); i < stack->count; i++) {
        const struct extent *extent = &stack->extents[i];
        if (extent->offset >= end)
            break;
        if (!extent->file)
            continue;
        size_t gap = extent->offset > offset ? extent->offset - offset : 0;
        memset(cursor, 0, gap);
        cursor += gap;
        offset += gap;

        size_t count = min_u64(extent_end(extent), end) - offset;
        uint64_t file_offset = extent->file_offset + (offset - extent->offset);
        int error = layer_file_read(extent->file, cursor, count, file_offset, mode);
        if (error)
            return error;
        cursor += count;
        offset += count;
    }
    memset(cursor, 0, end - offset);
    return 0;
}

int stack_read_extents(const struct layer_stack *stack, void *buffer, enum read_mode mode)
{
    char *cursor = buffer;
    int error = 0;
    for (size_t i = 0; i < stack->count && !error; cursor += stack->extents[i++].length)
        error = stack_read(stack, cursor, stack->extents[i].length, stack->extents[i].offset, mode);
    return error;
}

void stack_free(struct layer_stack *stack)
{
    free(stack->extents);
    *stack = (struct layer_stack){0};
}
