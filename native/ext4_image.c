#include "ext4_image.h"

#include "ext4_cache.h"

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <et/com_err.h>
#include <ext2fs/ext2fs.h>

#define UNUSED __attribute__((unused))
#define BLOCK_BYTES 4096
#define DOT_BYTES 12 /* the length of a directory record for "." or ".." */
#define LATEST_TIME_S (INT32_MAX + (3LL << 32))

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        errcode_t failure = (call);                                                                          \
        if (failure)                                                                                         \
            return simplified(failure);                                                                      \
    } while (0)

struct ext4_image {
    ext2_filsys fs;
};

static const uint32_t TYPE_OF_RECORD[EXT2_FT_MAX] = {
    [EXT2_FT_REG_FILE] = S_IFREG, [EXT2_FT_DIR] = S_IFDIR,  [EXT2_FT_CHRDEV] = S_IFCHR,
    [EXT2_FT_BLKDEV] = S_IFBLK,   [EXT2_FT_FIFO] = S_IFIFO, [EXT2_FT_SOCK] = S_IFSOCK,
    [EXT2_FT_SYMLINK] = S_IFLNK,
};

static int record_type(uint32_t mode)
{
    int type = EXT2_FT_MAX - 1;
    while (type > EXT2_FT_UNKNOWN && TYPE_OF_RECORD[type] != (mode & S_IFMT))
        type--;
    return type;
}

static long simplified(errcode_t code)
{
    if (code == EXT2_ET_NO_MEMORY)
        return ENOMEM;
    return code == EXT2_ET_BLOCK_ALLOC_FAIL || code == EXT2_ET_INODE_ALLOC_FAIL ? ENOSPC : code;
}

__attribute__((constructor)) static void register_messages(void)
{
    initialize_ext2_error_table();
}

const char *ext4_strerror(long code)
{
    return error_message(code);
}

long ext4_open(int fd, struct ext4_image **image)
{
    char name[sizeof "-2147483648"];
    snprintf(name, sizeof name, "%d", fd);
    ext2_filsys fs;
    TRY(ext2fs_open(name, EXT2_FLAG_RW | EXT2_FLAG_64BITS, 0, 0, &ext4_cache_manager, &fs));

    errcode_t error;
    if (fs->blocksize != BLOCK_BYTES || EXT2_INODE_SIZE(fs->super) < sizeof(struct ext2_inode_large))
        error = EXT2_ET_UNSUPP_FEATURE;
    else if (ext2fs_has_feature_journal_needs_recovery(fs->super))
        error = EUCLEAN; /* the next mount would replay the journal over our changes */
    else
        error = ext2fs_read_bitmaps(fs);
    if (!error)
        error = ext2fs_get_mem(sizeof **image, image);
    if (error) {
        ext2fs_free(fs);
        return simplified(error);
    }
    (*image)->fs = fs;
    return 0;
}

long ext4_close(struct ext4_image *image)
{
    /* libext2fs itself flushes only if the superblock has changed, and ignores an error in closing. */
    io_channel channel = image->fs->io;
    io_channel_bumpcount(channel);
    errcode_t error = ext2fs_close_free(&image->fs) ?: io_channel_flush(channel);
    io_channel_close(channel);
    ext2fs_free_mem(&image);
    return error;
}

/* Reading */

static int visit_record(ext2_ino_t directory UNUSED, int kind, struct ext2_dir_entry *record,
                        int offset UNUSED, int block_bytes UNUSED, char *block UNUSED, void *context)
{
    ext4_visitor *visit = context;
    if (kind == DIRENT_OTHER_FILE)
        (*visit)(record->name, ext2fs_dirent_name_len(record), record->inode,
                 TYPE_OF_RECORD[ext2fs_dirent_file_type(record) % EXT2_FT_MAX]);
    return 0;
}

long ext4_list(struct ext4_image *image, uint32_t directory, ext4_visitor visit)
{
    return simplified(ext2fs_dir_iterate2(image->fs, directory, 0, NULL, visit_record, &visit));
}

long ext4_read_symlink(struct ext4_image *image, uint32_t inode, char *target, size_t capacity)
{
    struct ext2_inode body;
    TRY(ext2fs_read_inode(image->fs, inode, &body));
    if (body.i_size >= capacity)
        return ENAMETOOLONG;
    target[body.i_size] = '\0';
    if (ext2fs_is_fast_symlink(&body)) {
        memcpy(target, body.i_block, body.i_size);
        return 0;
    }
    ext2_file_t file;
    TRY(ext2fs_file_open2(image->fs, inode, &body, 0, &file));
    errcode_t error = ext2fs_file_read(file, target, body.i_size, NULL);
    ext2fs_file_close(file);
    return error;
}

/* New inodes */

/* libext2fs counts names that directories and symlinks do not have yet. Here ext4_link counts them all. */
static long uncount_name(ext2_filsys fs, ext2_ino_t inode)
{
    struct ext2_inode body;
    TRY(ext2fs_read_inode(fs, inode, &body));
    body.i_links_count--;
    return ext2fs_write_inode(fs, inode, &body);
}

long ext4_new_directory(struct ext4_image *image, uint32_t parent, uint32_t *inode)
{
    ext2_filsys fs = image->fs;
    struct ext2_inode above;
    TRY(ext2fs_read_inode(fs, parent, &above));
    TRY(ext2fs_new_inode(fs, parent, S_IFDIR, NULL, inode));
    TRY(ext2fs_mkdir(fs, parent, *inode, NULL));
    /* A link count of 1 means "too many subdirectories to count", which ext2fs_mkdir does not know. */
    if (above.i_links_count == 1 || above.i_links_count >= EXT2_LINK_MAX) {
        above.i_links_count = 1;
        TRY(ext2fs_write_inode(fs, parent, &above));
    }
    return uncount_name(fs, *inode);
}

long ext4_new_symlink(struct ext4_image *image, uint32_t parent, const char *target, uint32_t *inode)
{
    if (!*target)
        return EINVAL;
    if (strlen(target) >= BLOCK_BYTES)
        return ENAMETOOLONG;
    TRY(ext2fs_new_inode(image->fs, parent, S_IFLNK, NULL, inode));
    TRY(ext2fs_symlink(image->fs, parent, *inode, NULL, target));
    return uncount_name(image->fs, *inode);
}

static long store_new_inode(ext2_filsys fs, ext2_ino_t parent, struct ext2_inode *body, uint32_t *inode)
{
    TRY(ext2fs_new_inode(fs, parent, body->i_mode, NULL, inode));
    ext2fs_inode_alloc_stats2(fs, *inode, +1, false);
    return ext2fs_write_new_inode(fs, *inode, body);
}

long ext4_new_file(struct ext4_image *image, uint32_t parent, uint64_t size_bytes, uint32_t *inode)
{
    /* Holes take no room, but a tar of a few bytes could claim exabytes of them for the caller to read. */
    if (size_bytes / BLOCK_BYTES > ext2fs_blocks_count(image->fs->super))
        return ENOSPC;
    struct ext2_inode body = {.i_mode = S_IFREG};
    TRY(ext2fs_inode_size_set(image->fs, &body, size_bytes));
    /* Opening the extent tree of a blank inode writes an empty tree into it. */
    ext2_extent_handle_t extents;
    TRY(ext2fs_extent_open2(image->fs, 0, &body, &extents));
    ext2fs_extent_free(extents);
    return store_new_inode(image->fs, parent, &body, inode);
}

long ext4_new_special(struct ext4_image *image, uint32_t parent, uint32_t type, uint32_t major,
                      uint32_t minor, uint32_t *inode)
{
    if (major >= 1 << 12 || minor >= 1 << 20)
        return EOVERFLOW;
    struct ext2_inode body = {.i_mode = type};
    if (major < 256 && minor < 256)
        body.i_block[0] = major << 8 | minor;
    else
        body.i_block[1] = (minor >> 8) << 20 | major << 8 | (minor & 0xff);
    return store_new_inode(image->fs, parent, &body, inode);
}

/* Names */

/* Turns a directory's first block into the root of a hash tree whose only leaf is its second block. */
static void make_index_root(ext2_filsys fs, char *block)
{
    struct ext2_dir_entry *dot_dot = (void *)(block + DOT_BYTES);
    struct ext2_dx_root_info *root = (void *)(block + 2 * DOT_BYTES);
    struct ext2_dx_entry *leaves = (void *)(root + 1);
    struct ext2_dx_countlimit *header = (void *)leaves; /* takes the place of the first leaf's hash */
    size_t room = block + BLOCK_BYTES - (char *)leaves;
    if (ext2fs_has_feature_metadata_csum(fs->super))
        room -= sizeof(struct ext2_dx_tail);

    dot_dot->rec_len = BLOCK_BYTES - DOT_BYTES;
    memset(root, 0, BLOCK_BYTES - 2 * DOT_BYTES);
    root->hash_version = fs->super->s_def_hash_version;
    root->info_length = sizeof *root;
    header->limit = room / sizeof *leaves;
    header->count = 1;
    leaves[0].block = 1;
}

/* libext2fs maintains a hash tree but never starts one, and Linux starts one only as a directory outgrows its
 * first block. Without this, each insertion here and each lookup in the guest would scan the directory. */
static long grow_directory(ext2_filsys fs, ext2_ino_t directory)
{
    struct ext2_inode body;
    TRY(ext2fs_expand_dir(fs, directory));
    TRY(ext2fs_read_inode(fs, directory, &body));
    if (body.i_size != 2 * BLOCK_BYTES) /* lost+found is born long and plain, and stays so */
        return 0;

    _Alignas(uint32_t) char old[BLOCK_BYTES], root[BLOCK_BYTES];
    blk64_t first;
    TRY(ext2fs_bmap2(fs, directory, &body, NULL, 0, 0, NULL, &first));
    TRY(ext2fs_read_dir_block4(fs, first, old, 0, directory));
    memcpy(root, old, BLOCK_BYTES);
    make_index_root(fs, root);
    body.i_flags |= EXT2_INDEX_FL;
    TRY(ext2fs_write_inode(fs, directory, &body));
    TRY(ext2fs_write_dir_block4(fs, first, root, 0, directory));

    /* ext2fs_link has just walked these records, so their lengths are known to be sound. */
    const struct ext2_dir_entry *record = (void *)(old + DOT_BYTES);
    for (size_t at = DOT_BYTES + record->rec_len; at < BLOCK_BYTES; at += record->rec_len) {
        record = (void *)(old + at);
        if (!record->inode)
            continue;
        char name[EXT2_NAME_LEN + 1] = {0};
        memcpy(name, record->name, ext2fs_dirent_name_len(record));
        TRY(ext2fs_link(fs, directory, name, record->inode, ext2fs_dirent_file_type(record)));
    }
    return 0;
}

long ext4_link(struct ext4_image *image, uint32_t parent, const char *name, uint32_t inode)
{
    ext2_filsys fs = image->fs;
    struct ext2_inode body;
    if (strlen(name) > EXT2_NAME_LEN)
        return ENAMETOOLONG;
    TRY(ext2fs_read_inode(fs, inode, &body));
    if (body.i_links_count >= EXT2_LINK_MAX)
        return EMLINK;
    body.i_links_count++;
    TRY(ext2fs_write_inode(fs, inode, &body));

    errcode_t error = ext2fs_link(fs, parent, name, inode, record_type(body.i_mode));
    if (error == EXT2_ET_DIR_NO_SPACE) {
        TRY(grow_directory(fs, parent));
        error = ext2fs_link(fs, parent, name, inode, record_type(body.i_mode));
    }
    return simplified(error);
}

static long free_inode(ext2_filsys fs, ext2_ino_t inode, struct ext2_inode *body)
{
    if (ext2fs_inode_has_valid_blocks2(fs, body))
        TRY(ext2fs_punch(fs, inode, body, NULL, 0, ~0ULL));
    TRY(ext2fs_free_ext_attr(fs, inode, NULL));
    ext2fs_inode_alloc_stats2(fs, inode, -1, S_ISDIR(body->i_mode));
    /* Unlike ext2fs_write_inode, this also wipes the xattrs in the inode's tail. */
    return ext2fs_write_new_inode(fs, inode, &(struct ext2_inode){0});
}

long ext4_unlink(struct ext4_image *image, uint32_t parent, const char *name, uint32_t inode)
{
    ext2_filsys fs = image->fs;
    struct ext2_inode body, above;
    TRY(ext2fs_unlink(fs, parent, name, inode, 0));
    TRY(ext2fs_read_inode(fs, inode, &body));
    if (S_ISDIR(body.i_mode)) {
        TRY(ext2fs_read_inode(fs, parent, &above));
        if (above.i_links_count > 2)
            TRY(uncount_name(fs, parent));
    } else if (body.i_links_count > 1) {
        return uncount_name(fs, inode);
    }
    return free_inode(fs, inode, &body);
}

/* Contents and metadata */

long ext4_write(struct ext4_image *image, uint32_t inode, uint64_t offset, const char *data, uint32_t length)
{
    ext2_file_t file;
    TRY(ext2fs_file_open(image->fs, inode, EXT2_FILE_WRITE, &file));
    errcode_t error = ext2fs_file_llseek(file, offset, EXT2_SEEK_SET, NULL);
    if (!error)
        error = ext2fs_file_write(file, data, length, NULL);
    errcode_t flush_error = ext2fs_file_close(file);
    return simplified(error ? error : flush_error);
}

static long store_attributes(struct ext4_image *image, uint32_t inode,
                             const struct ext4_attributes *attributes, bool all_times)
{
    struct ext2_inode_large body;
    TRY(ext2fs_read_inode_full(image->fs, inode, EXT2_INODE(&body), sizeof body));
    body.i_mode = (body.i_mode & S_IFMT) | (attributes->permissions & ALLPERMS);
    body.i_uid = attributes->uid;
    body.i_gid = attributes->gid;
    ext2fs_set_i_uid_high(body, attributes->uid >> 16);
    ext2fs_set_i_gid_high(body, attributes->gid >> 16);

    /* A time is 32 signed bits, plus two bits beside the nanoseconds that count wrap-arounds. */
    int64_t seconds = attributes->mtime_s;
    seconds = seconds < INT32_MIN ? INT32_MIN : seconds > LATEST_TIME_S ? LATEST_TIME_S : seconds;
    uint32_t extra = attributes->mtime_ns << EXT4_EPOCH_BITS | (seconds - (int32_t)seconds) >> 32;
    body.i_ctime = seconds;
    body.i_ctime_extra = extra;
    if (all_times) {
        body.i_mtime = body.i_atime = body.i_crtime = seconds;
        body.i_mtime_extra = body.i_atime_extra = body.i_crtime_extra = extra;
    }
    return ext2fs_write_inode_full(image->fs, inode, EXT2_INODE(&body), sizeof body);
}

long ext4_set_attributes(struct ext4_image *image, uint32_t inode, const struct ext4_attributes *attributes)
{
    return store_attributes(image, inode, attributes, true);
}

long ext4_change_attributes(struct ext4_image *image, uint32_t inode,
                            const struct ext4_attributes *attributes)
{
    return store_attributes(image, inode, attributes, false);
}

long ext4_set_xattr(struct ext4_image *image, uint32_t inode, const char *name, const char *value,
                    size_t length)
{
    if (strlen(name) > UINT8_MAX || length > BLOCK_BYTES)
        return E2BIG;
    struct ext2_xattr_handle *xattrs;
    TRY(ext2fs_xattrs_open(image->fs, inode, &xattrs));
    errcode_t error = ext2fs_xattrs_read(xattrs);
    if (!error)
        error = ext2fs_xattr_set(xattrs, name, value, length);
    ext2fs_xattrs_close(&xattrs);
    return error == EXT2_ET_EA_NO_SPACE ? E2BIG : simplified(error);
}

long ext4_clear_xattrs(struct ext4_image *image, uint32_t inode)
{
    /* A handle that has read nothing is an empty set, and writing it replaces what the inode had. */
    struct ext2_xattr_handle *xattrs;
    TRY(ext2fs_xattrs_open(image->fs, inode, &xattrs));
    errcode_t error = ext2fs_xattrs_write(xattrs);
    ext2fs_xattrs_close(&xattrs);
    return error;
}
