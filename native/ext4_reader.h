/* Read an ext4 filesystem that nobody vouches for through libext2fs, one inode at a time. Nothing is written.
 *
 * One thread at a time may use a reader. The caller owns every pointer that it passes. Functions return 0 or
 * a code for ext4_strerror. E2BIG means that the result does not fit. Blocks have 4 KiB. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct ext4_reader;

struct ext4_layout {
    uint64_t block_count;
    uint32_t group_count;
    uint32_t inodes_per_group;
    uint32_t inode_bytes;
    uint32_t first_inode;   /* that is not reserved */
    uint32_t journal_inode; /* 0 unless a mount would look there for something to replay */
    uint32_t checksum_seed; /* 0 without checksums */
};

struct ext4_inode {
    uint32_t mode;
    uint32_t uid;
    uint32_t gid;
    uint32_t links;
    uint64_t size;
    int64_t mtime_s;
    uint32_t mtime_ns;
    int64_t atime_s;
    int64_t ctime_s;
    uint32_t major;
    uint32_t minor;
    uint64_t xattr_block;
    bool has_blocks;
    char short_target[60]; /* of a symlink that has none */
};

struct ext4_run {
    uint64_t logical;
    uint64_t physical;
    uint64_t count;
    bool is_map; /* these blocks say where others are, and have no place in the file */
};

/* The descriptor stays the caller's, and must be open until ext4_reader_close. */
long ext4_reader_open(int fd, uint64_t disk_bytes, struct ext4_reader **reader, struct ext4_layout *layout);
void ext4_reader_close(struct ext4_reader *reader);

uint64_t ext4_inode_table(struct ext4_reader *reader, uint32_t group);
long ext4_read_inode(struct ext4_reader *reader, uint32_t number, struct ext4_inode *inode);
/* Of an inode that has blocks, unchecked and without those that read as zeros. `count` is first the capacity.
 */
long ext4_read_runs(struct ext4_reader *reader, uint32_t number, struct ext4_run *runs, size_t *count);
/* Verifies its checksum. */
long ext4_read_directory_block(struct ext4_reader *reader, uint32_t number, uint64_t block, char *data);
/* For each, as getxattr gives it: its name, a NUL, a 32-bit length and its value. `length` is first the
 * capacity. */
long ext4_read_xattrs(struct ext4_reader *reader, uint32_t number, char *data, size_t *length);
