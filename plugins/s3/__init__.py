"""Snapshot stores: an S3 bucket, or a folder that the nodes share."""
