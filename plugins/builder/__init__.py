"""Pulls, imports, builds and pushes templates, and reads Dockerfiles."""
