"""Clustering: several hosts behind one API, with etcd for membership, routing and sandbox ownership."""
