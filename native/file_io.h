/* Whole reads and writes. A file that ends early is -EIO, never zeros. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

int read_exactly(int fd, void *buffer, size_t length, uint64_t offset);
int write_exactly(int fd, const void *buffer, size_t length, uint64_t offset);

/* False unless the page cache has it all. Never waits for the disk. */
bool read_if_cached(int fd, void *buffer, size_t length, uint64_t offset);

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}
