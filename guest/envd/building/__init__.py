"""The steps of a template's build that the image may have no program for. The host runs them as commands."""
