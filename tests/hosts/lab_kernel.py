"""The lab's kernel, which is its Debian's cloud kernel, and an initramfs with all the modules that it will need."""

import hashlib
import subprocess

from agentenv_plugins.debian import kernel, packages, tools_drive
from agentenv_plugins.debian.build_cache import cached
from agentenv_plugins.debian.guest_files import build_guest_files
from agentenv_plugins.debian.initramfs import pack_initramfs
from agentenv_plugins.ext4.provider import Ext4
from tests.hosts.host import CACHE
from tests.hosts.lab_system import SYSTEM

MODULES = [
    *("virtio_mmio", "virtio_blk", "virtio_net", "kvm-amd", "loop", "tun", "veth"),
    *("nft_chain_nat", "nft_connlimit", "nft_ct", "nft_limit", "nft_masq", "nft_nat", "nft_reject_ipv4"),
    *("nf_conntrack_netlink", "nfnetlink_log", "nft_log"),
]


def build_kernel(folder, init):
    """Returns the paths of both."""
    guest = build_guest_files(CACHE / "guest", Ext4(), print)
    drive = tools_drive.find_one(CACHE / "guest", f"runtime/*/{tools_drive.MOUNT_POINT}")
    busybox = drive / tools_drive.BUSYBOX
    if SYSTEM.suite == packages.SUITE:  # the guests have it too
        image = guest.kernel
        modules = kernel.read_modules(tools_drive.find_one(drive, "lib/modules/*"), [*MODULES, "ublk_drv"])
    else:
        image, modules = _older_kernel(busybox)
    (initramfs := folder / "initramfs").write_bytes(pack_initramfs(init, busybox.read_bytes(), modules))
    return image, initramfs


def _older_kernel(busybox):
    """It has no ublk, its FUSE is a module, and its modules are not compressed."""

    def build(output, scratch):
        options = ["--quiet", "--mode=unshare", "--variant=extract", f"--keyring={packages.KEYRING}"]
        subprocess.run(["mmdebstrap", *options, "--include=linux-image-cloud-amd64", SYSTEM.suite, scratch], check=True)
        modules = tools_drive.find_one(scratch, "lib/modules/*")
        subprocess.run([busybox, "depmod", "-b", scratch, modules.name], check=True)
        modules.rename(output / "modules")
        tools_drive.find_one(scratch, "boot/vmlinuz-*").rename(output / "kernel")

    with cached(CACHE / "lab-kernel", hashlib.sha256(SYSTEM.suite.encode()).hexdigest(), build) as built:
        lines = (built / "modules/modules.dep").read_text().replace(":", "").splitlines()
        needs = {paths[0].rpartition("/")[2].removesuffix(".ko"): paths for paths in map(str.split, lines)}
        in_order = [built / "modules" / path for name in [*MODULES, "fuse"] for path in reversed(needs[name])]
        return built / "kernel", {path.stem: path.read_bytes() for path in in_order}
