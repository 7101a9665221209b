"""Makes ext4 filesystems and writes tars into them, without mounting anything."""
