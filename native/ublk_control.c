#include "ublk_control.h"

#include "layer_index.h"
#include "ublk_abi.h"
#include "workers.h"

#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEEDED_FEATURES (UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE | FEATURE_USER_COPY)

/* A ring for each command, so that a slow one holds up no other. `payload` goes both ways. */
static int run_command(const struct ublk_control *control, unsigned operation, unsigned number, void *payload,
                       uint16_t length)
{
    struct io_uring ring;
    void *copy = malloc(length + 1);
    int result = copy ? io_uring_queue_init(1, &ring, IORING_SETUP_SQE128) : -ENOMEM;
    if (result < 0) {
        free(copy);
        return result;
    }
    if (length)
        memcpy(copy, payload, length);
    struct ublksrv_ctrl_cmd command = {
        .dev_id = number,
        .queue_id = -1,
        .len = length,
        .addr = length ? (uintptr_t)copy : 0,
        .data = {getpid()}, /* read by the commands that name the server */
    };
    struct io_uring_sqe *sqe = io_uring_get_sqe(&ring); /* a new ring's entry is there, and is all zeros */
    sqe->opcode = IORING_OP_URING_CMD;
    sqe->fd = control->fd;
    sqe->cmd_op = operation;
    memcpy((char *)sqe + offsetof(struct io_uring_sqe, cmd), &command, sizeof command);

    struct io_uring_cqe *cqe;
    struct __kernel_timespec timeout = {control->timeout_ms / 1000, control->timeout_ms % 1000 * 1000000L};
    if ((result = io_uring_submit(&ring)) >= 0)
        while ((result = io_uring_wait_cqe_timeout(&ring, &cqe, &timeout)) == -EINTR)
            continue;
    /* Without an answer the copy is leaked, because the kernel may yet write to it. */
    if (result == 0) {
        result = cqe->res;
        if (length)
            memcpy(payload, copy, length);
        free(copy);
    }
    io_uring_queue_exit(&ring);
    return result;
}

int ublk_add(const struct ublk_control *control, uint64_t owner)
{
    /* The kernel clears the flags that it does not know. */
    struct ublksrv_ctrl_dev_info info = {
        .nr_hw_queues = 1,
        .queue_depth = QUEUE_DEPTH,
        .max_io_buf_bytes = MAX_REQUEST_BYTES,
        .dev_id = -1,
        .flags = NEEDED_FEATURES | FEATURE_IOCTL_ENCODE | FEATURE_NO_PARTITION_SCAN,
        .ublksrv_flags = owner,
    };
    int error = run_command(control, CONTROL_WRITE(UBLK_CMD_ADD_DEV), -1, &info, sizeof info);
    if (error)
        return error;
    if ((info.flags & NEEDED_FEATURES) != NEEDED_FEATURES)
        return ublk_delete(control, info.dev_id) ?: -EOPNOTSUPP;
    return info.dev_id;
}

int ublk_owner(const struct ublk_control *control, unsigned number, uint64_t *owner)
{
    struct ublksrv_ctrl_dev_info info = {0};
    int error = run_command(control, CONTROL_READ(UBLK_CMD_GET_DEV_INFO), number, &info, sizeof info);
    *owner = info.ublksrv_flags;
    return error;
}

int ublk_start(const struct ublk_control *control, unsigned number, uint64_t size, bool writable)
{
    struct ublk_params params = {
        .len = sizeof params,
        .types = UBLK_PARAM_TYPE_BASIC | (writable ? UBLK_PARAM_TYPE_DISCARD : 0),
        .basic.attrs = writable ? UBLK_ATTR_VOLATILE_CACHE : UBLK_ATTR_READ_ONLY,
        .basic.logical_bs_shift = __builtin_ctz(SECTOR_BYTES),
        .basic.physical_bs_shift = __builtin_ctz(BLOCK_BYTES),
        .basic.io_min_shift = __builtin_ctz(BLOCK_BYTES),
        .basic.io_opt_shift = __builtin_ctz(BLOCK_BYTES),
        .basic.max_sectors = MAX_REQUEST_BYTES / SECTOR_BYTES,
        .basic.dev_sectors = size / SECTOR_BYTES,
        .discard.discard_granularity = BLOCK_BYTES,
        .discard.max_discard_sectors = (1 << 30) / SECTOR_BYTES,
        .discard.max_write_zeroes_sectors = (1 << 30) / SECTOR_BYTES,
        .discard.max_discard_segments = 1,
    };
    return run_command(control, CONTROL_WRITE(UBLK_CMD_SET_PARAMS), number, &params, sizeof params)
               ?: run_command(control, CONTROL_WRITE(UBLK_CMD_START_DEV), number, NULL, 0);
}

int ublk_stop(const struct ublk_control *control, unsigned number)
{
    return run_command(control, CONTROL_WRITE(UBLK_CMD_STOP_DEV), number, NULL, 0);
}

int ublk_delete(const struct ublk_control *control, unsigned number)
{
    return run_command(control, CONTROL_WRITE(UBLK_CMD_DEL_DEV), number, NULL, 0);
}

int ublk_begin_recovery(const struct ublk_control *control, unsigned number)
{
    return run_command(control, CONTROL_WRITE(UBLK_CMD_START_USER_RECOVERY), number, NULL, 0);
}

int ublk_end_recovery(const struct ublk_control *control, unsigned number)
{
    return run_command(control, CONTROL_WRITE(UBLK_CMD_END_USER_RECOVERY), number, NULL, 0);
}
