"""The built-in plugins. They are found by entry point, like anyone else's."""
