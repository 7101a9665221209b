"""Makes ext4 filesystems, writes tars into them and reads them, without mounting anything."""
