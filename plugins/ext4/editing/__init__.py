"""Reads and changes single files of a disk that a guest may have written."""
