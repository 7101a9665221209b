/* Whole reads and writes. Each returns 0 or -errno; a file that ends early is -EIO, never zeros. */
#pragma once
#include <stddef.h>
#include <stdint.h>

int read_exactly(int fd, void *buffer, size_t length, uint64_t offset);
int write_exactly(int fd, const void *buffer, size_t length, uint64_t offset);

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}
