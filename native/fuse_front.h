/* Disks and memory images as the files of one flat FUSE folder, spoken directly on /dev/fuse.
 *
 * A file's name is its node id in decimal, and handles carry no state. So a new process that is given the
 * same descriptor and adds the same nodes carries on where a killed one stopped.
 *
 * One folder a process. Any thread may call; requests run on a pool of C threads. */
#pragma once
#include "disk.h"

enum fuse_kind {
    FUSE_DISK,           /* bypasses the page cache */
    FUSE_READ_ONLY_DISK, /* the same, and cannot be opened for writing */
    FUSE_MEMORY,         /* stays in the page cache, which its mappers share; cannot be opened for writing */
    FUSE_MEMORY_WRITE_OPEN, /* the same, but may be opened for writing. It still never changes */
};

/* `node` is above 1 and never used twice. The disk is borrowed until fuse_remove returns. */
int fuse_add(uint64_t node, struct disk *disk, enum fuse_kind kind);

/* Waits for the node's requests, and has the kernel forget it and its cache. */
void fuse_remove(uint64_t node);

/* Serve a mounted descriptor, which is borrowed for good. */
int fuse_serve(int fd);

/* Have the kernel send again what an earlier process read and never answered. Call before fuse_serve.
 * -EINVAL before Linux 6.9. */
int fuse_resend(int fd);
