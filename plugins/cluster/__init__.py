"""Many hosts as one, with etcd for membership, routing and ownership."""
