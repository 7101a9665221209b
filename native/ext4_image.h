/* Edit an unmounted ext4 image through libext2fs, one inode at a time. Paths are the caller's business.
 *
 * One thread at a time may use an image. The caller owns every pointer that it passes.
 * Functions return 0 or a code for ext4_strerror: an errno value, or one of libext2fs's own. Lack of blocks
 * or inodes is always ENOSPC. After any failure the image is only good for closing and deleting. */
#pragma once
#include <stddef.h>
#include <stdint.h>

struct ext4_image;

struct ext4_attributes {
    uint32_t permissions; /* with the setuid, setgid and sticky bits */
    uint32_t uid;
    uint32_t gid;
    int64_t mtime_s; /* clamped to what ext4 can hold; serves as every other time too */
    uint32_t mtime_ns;
};

typedef void (*ext4_visitor)(const char *name, size_t name_length, uint32_t inode, uint32_t type);

const char *ext4_strerror(long code);

/* The descriptor stays the caller's, and must be open for reading and writing until ext4_close. */
long ext4_open(int fd, struct ext4_image **image);
/* Frees the image even when it fails. */
long ext4_close(struct ext4_image *image);

/* Visits all but "." and "..". Here and below, a type is one of the S_IF constants. */
long ext4_list(struct ext4_image *image, uint32_t directory, ext4_visitor visit);
long ext4_read_symlink(struct ext4_image *image, uint32_t inode, char *target, size_t capacity);

/* These make an inode with no name, which must then be given to ext4_link with the same parent. */
long ext4_new_directory(struct ext4_image *image, uint32_t parent, uint32_t *inode);
long ext4_new_symlink(struct ext4_image *image, uint32_t parent, const char *target, uint32_t *inode);
long ext4_new_file(struct ext4_image *image, uint32_t parent, uint64_t size_bytes, uint32_t *inode);
long ext4_new_special(struct ext4_image *image, uint32_t parent, uint32_t type, uint32_t major,
                      uint32_t minor, uint32_t *inode);

/* The name must be unused: checking would cost a scan of the directory. */
long ext4_link(struct ext4_image *image, uint32_t parent, const char *name, uint32_t inode);
/* Frees the inode with its last name. A directory must be empty. */
long ext4_unlink(struct ext4_image *image, uint32_t parent, const char *name, uint32_t inode);

long ext4_write(struct ext4_image *image, uint32_t inode, uint64_t offset, const char *data, uint32_t length);
long ext4_set_attributes(struct ext4_image *image, uint32_t inode, const struct ext4_attributes *attributes);
/* Of the times, this sets only that of the last change of status, as chmod and chown do. */
long ext4_change_attributes(struct ext4_image *image, uint32_t inode,
                            const struct ext4_attributes *attributes);
long ext4_set_xattr(struct ext4_image *image, uint32_t inode, const char *name, const char *value,
                    size_t length);
long ext4_clear_xattrs(struct ext4_image *image, uint32_t inode);
