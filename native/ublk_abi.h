/* The kernel's ublk interface, with the parts that are newer than Debian 12's headers. */
#pragma once
#include <linux/ioctl.h>
#include <linux/ublk_cmd.h>

/* Some kernels accept commands only in ioctl encoding. */
#define CONTROL_READ(number) _IOR('u', number, struct ublksrv_ctrl_cmd)
#define CONTROL_WRITE(number) _IOWR('u', number, struct ublksrv_ctrl_cmd)
#define IO_COMMAND(number) _IOWR('u', number, struct ublksrv_io_cmd)

#define FEATURE_IOCTL_ENCODE (1ULL << 6)
#define FEATURE_USER_COPY (1ULL << 7)
#define FEATURE_NO_PARTITION_SCAN (1ULL << 18)

/* With user copy, a request's bytes are read and written at this offset of /dev/ublkcN (queue 0). */
#define REQUEST_DATA_OFFSET(tag) (UBLKSRV_IO_BUF_OFFSET + ((uint64_t)(tag) << 25))

#define QUEUE_DEPTH 32
