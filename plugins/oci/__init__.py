"""Images: OCI and Docker registries, OCI layouts and the archives of `docker save`."""
