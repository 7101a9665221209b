"""Block storage: overlaybd layers, served as ublk devices or FUSE files by a block server."""
