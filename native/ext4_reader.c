#include "ext4_reader.h"

#include "ext4_cache.h"
#include "file_io.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define UNUSED __attribute__((unused))
#define BLOCK_BYTES 4096
#define FEWEST_BLOCKS_PER_GROUP 1024 /* or the descriptors alone could take gigabytes */
/* The others change what names or blocks mean, and no disk starts with them. */
#define KNOWN_FEATURES                                                                                       \
    (EXT2_FEATURE_INCOMPAT_FILETYPE | EXT3_FEATURE_INCOMPAT_RECOVER | EXT2_FEATURE_INCOMPAT_META_BG |        \
     EXT3_FEATURE_INCOMPAT_EXTENTS | EXT4_FEATURE_INCOMPAT_64BIT | EXT4_FEATURE_INCOMPAT_FLEX_BG |           \
     EXT4_FEATURE_INCOMPAT_CSUM_SEED | EXT4_FEATURE_INCOMPAT_LARGEDIR)

struct ext4_reader {
    ext2_filsys fs;
};

/* Before libext2fs allocates by what the superblock says. */
static errcode_t check_superblock(int fd, uint64_t disk_bytes)
{
    struct ext2_super_block super;
    if (disk_bytes < BLOCK_BYTES)
        return EXT2_ET_SHORT_READ;
    int error = read_exactly(fd, &super, sizeof super, SUPERBLOCK_OFFSET);
    if (error)
        return -error;
    if (super.s_magic != EXT2_SUPER_MAGIC)
        return EXT2_ET_BAD_MAGIC;
    if (super.s_log_block_size != 2 || super.s_feature_incompat & ~KNOWN_FEATURES ||
        ext2fs_has_feature_bigalloc(&super) || super.s_creator_os != EXT2_OS_LINUX ||
        super.s_blocks_per_group < FEWEST_BLOCKS_PER_GROUP)
        return EXT2_ET_UNSUPP_FEATURE;
    return ext2fs_blocks_count(&super) > disk_bytes / BLOCK_BYTES ? EXT2_ET_CORRUPT_SUPERBLOCK : 0;
}

long ext4_reader_open(int fd, uint64_t disk_bytes, struct ext4_reader **reader, struct ext4_layout *layout)
{
    char name[sizeof "-2147483648"];
    snprintf(name, sizeof name, "%d", fd);
    ext2_filsys fs;
    errcode_t error = check_superblock(fd, disk_bytes);
    if (error || (error = ext2fs_open(name, EXT2_FLAG_64BITS, 0, 0, &ext4_cache_manager, &fs)))
        return error;
    if ((error = ext2fs_get_mem(sizeof **reader, reader))) {
        ext2fs_free(fs);
        return error;
    }
    (*reader)->fs = fs;
    struct ext2_super_block *super = fs->super;
    bool is_in_use = ext2fs_has_feature_journal(super) && ext2fs_has_feature_journal_needs_recovery(super);
    *layout = (struct ext4_layout){
        .block_count = ext2fs_blocks_count(super),
        .group_count = fs->group_desc_count,
        .inodes_per_group = super->s_inodes_per_group,
        .inode_bytes = EXT2_INODE_SIZE(super),
        .first_inode = EXT2_FIRST_INODE(super),
        .journal_inode = is_in_use ? super->s_journal_inum : 0,
        .checksum_seed = ext2fs_has_feature_metadata_csum(super) ? fs->csum_seed : 0,
    };
    return 0;
}

void ext4_reader_close(struct ext4_reader *reader)
{
    ext2fs_free(reader->fs);
    ext2fs_free_mem(&reader);
}

uint64_t ext4_inode_table(struct ext4_reader *reader, uint32_t group)
{
    return ext2fs_inode_table_loc(reader->fs, group);
}

static int64_t seconds_of(uint32_t low, uint32_t extra)
{
    return (int32_t)low + ((int64_t)(extra & EXT4_EPOCH_MASK) << 32);
}

long ext4_read_inode(struct ext4_reader *reader, uint32_t number, struct ext4_inode *inode)
{
    struct ext2_inode_large body = {0};
    errcode_t error = ext2fs_read_inode_full(reader->fs, number, EXT2_INODE(&body), sizeof body);
    if (error)
        return error;
    if (body.i_flags & (EXT4_INLINE_DATA_FL | EXT4_ENCRYPT_FL))
        return EXT2_ET_UNSUPP_FEATURE;

    size_t used = EXT2_GOOD_OLD_INODE_SIZE + body.i_extra_isize;
    uint32_t extra = inode_includes(used, i_mtime_extra) ? body.i_mtime_extra : 0;
    uint64_t size = EXT2_I_SIZE(&body);
    *inode = (struct ext4_inode){
        .mode = body.i_mode,
        .uid = body.i_uid | (uint32_t)body.osd2.linux2.l_i_uid_high << 16,
        .gid = body.i_gid | (uint32_t)body.osd2.linux2.l_i_gid_high << 16,
        .links = body.i_links_count,
        .size = size,
        .mtime_s = seconds_of(body.i_mtime, extra),
        .mtime_ns = extra >> EXT4_EPOCH_BITS,
        .atime_s = seconds_of(body.i_atime, inode_includes(used, i_atime_extra) ? body.i_atime_extra : 0),
        .ctime_s = seconds_of(body.i_ctime, inode_includes(used, i_ctime_extra) ? body.i_ctime_extra : 0),
        .xattr_block = ext2fs_file_acl_block(reader->fs, EXT2_INODE(&body)),
        .has_blocks = S_ISREG(body.i_mode) || S_ISDIR(body.i_mode) ||
                      (S_ISLNK(body.i_mode) && size >= sizeof body.i_block),
    };
    memcpy(inode->short_target, body.i_block, sizeof inode->short_target);
    if (S_ISCHR(body.i_mode) || S_ISBLK(body.i_mode)) {
        uint32_t device = body.i_block[0] ? body.i_block[0] & 0xffff : body.i_block[1];
        inode->major = device >> 8 & 0xfff;
        inode->minor = (device & 0xff) | (device >> 12 & 0xfff00);
    }
    return 0;
}

/* Where a file's blocks are */

struct runs {
    struct ext4_run *items;
    size_t count;
    size_t steps_left; /* a hostile tree may lead to the same block without end */
    bool is_full;
};

static bool take_step(struct runs *runs)
{
    runs->is_full = runs->steps_left-- == 0;
    return !runs->is_full;
}

static int note_block(ext2_filsys fs UNUSED, blk64_t *block, e2_blkcnt_t logical, blk64_t parent UNUSED,
                      int offset UNUSED, void *context)
{
    struct runs *runs = context;
    struct ext4_run *last = runs->count ? &runs->items[runs->count - 1] : NULL;
    if (last && !last->is_map && last->logical + last->count == (uint64_t)logical &&
        last->physical + last->count == *block)
        last->count++;
    else if (take_step(runs))
        runs->items[runs->count++] = (struct ext4_run){logical < 0 ? 0 : logical, *block, 1, logical < 0};
    return runs->is_full ? BLOCK_ABORT : 0;
}

static errcode_t note_extents(ext2_filsys fs, ext2_ino_t number, struct ext2_inode *body, struct runs *runs)
{
    ext2_extent_handle_t handle;
    errcode_t error = ext2fs_extent_open2(fs, number, body, &handle);
    if (error)
        return error;
    struct ext2fs_extent extent;
    for (int move = EXT2_EXTENT_ROOT; !(error = ext2fs_extent_get(handle, move, &extent)) && take_step(runs);
         move = EXT2_EXTENT_NEXT) {
        if (extent.e_flags & (EXT2_EXTENT_FLAGS_SECOND_VISIT | EXT2_EXTENT_FLAGS_UNINIT))
            continue;
        bool is_map = !(extent.e_flags & EXT2_EXTENT_FLAGS_LEAF);
        runs->items[runs->count++] =
            (struct ext4_run){extent.e_lblk, extent.e_pblk, is_map ? 1 : extent.e_len, is_map};
    }
    ext2fs_extent_free(handle);
    return error == EXT2_ET_EXTENT_NO_NEXT ? 0 : error;
}

long ext4_read_runs(struct ext4_reader *reader, uint32_t number, struct ext4_run *items, size_t *count)
{
    struct runs runs = {.items = items, .steps_left = *count};
    struct ext2_inode body;
    errcode_t error = ext2fs_read_inode(reader->fs, number, &body);
    if (!error && body.i_flags & EXT4_EXTENTS_FL)
        error = note_extents(reader->fs, number, &body, &runs);
    else if (!error)
        error = ext2fs_block_iterate3(reader->fs, number, BLOCK_FLAG_READ_ONLY, NULL, note_block, &runs);
    *count = runs.count;
    return runs.is_full ? E2BIG : error;
}

long ext4_read_directory_block(struct ext4_reader *reader, uint32_t number, uint64_t block, char *data)
{
    return ext2fs_read_dir_block4(reader->fs, block, data, 0, number);
}

/* Extended attributes */

struct xattrs {
    struct ext2_xattr_handle *handle;
    char *next;
    size_t room;
    errcode_t error;
};

static void append(struct xattrs *xattrs, const void *data, size_t length)
{
    if (length > xattrs->room) {
        xattrs->error = E2BIG;
    } else if (length) {
        xattrs->next = mempcpy(xattrs->next, data, length);
        xattrs->room -= length;
    }
}

static int note_xattr(char *name, char *stored UNUSED, size_t stored_length UNUSED, void *context)
{
    struct xattrs *xattrs = context;
    void *value = NULL;
    size_t length = 0;
    /* Unlike the stored value, this has an ACL in the form that setxattr takes. */
    if ((xattrs->error = ext2fs_xattr_get(xattrs->handle, name, &value, &length)))
        return XATTR_ABORT;
    append(xattrs, name, strlen(name) + 1);
    append(xattrs, &(uint32_t){length}, sizeof(uint32_t));
    append(xattrs, value, length);
    ext2fs_free_mem(&value);
    return xattrs->error ? XATTR_ABORT : 0;
}

long ext4_read_xattrs(struct ext4_reader *reader, uint32_t number, char *data, size_t *length)
{
    struct xattrs xattrs = {.next = data, .room = *length};
    *length = 0;
    errcode_t error = ext2fs_xattrs_open(reader->fs, number, &xattrs.handle);
    if (error)
        return error == EXT2_ET_MISSING_EA_FEATURE ? 0 : error;
    if (!(error = ext2fs_xattrs_read(xattrs.handle)))
        error = ext2fs_xattrs_iterate(xattrs.handle, note_xattr, &xattrs);
    ext2fs_xattrs_close(&xattrs.handle);
    *length = xattrs.next - data;
    return error ?: xattrs.error;
}
