#include "file_io.h"

#include <errno.h>
#include <sys/uio.h>
#include <unistd.h>

int read_exactly(int fd, void *buffer, size_t length, uint64_t offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = pread(fd, (char *)buffer + done, length - done, offset + done);
        if (count > 0)
            done += count;
        else if (count == 0 || errno != EINTR)
            return count == 0 ? -EIO : -errno;
    }
    return 0;
}

bool read_if_cached(int fd, void *buffer, size_t length, uint64_t offset)
{
    return preadv2(fd, &(struct iovec){buffer, length}, 1, offset, RWF_NOWAIT) == (ssize_t)length;
}

int write_exactly(int fd, const void *buffer, size_t length, uint64_t offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = pwrite(fd, (const char *)buffer + done, length - done, offset + done);
        if (count > 0)
            done += count;
        else if (count == 0 || errno != EINTR)
            return count == 0 ? -EIO : -errno;
    }
    return 0;
}
