"""What pyproject.toml cannot say: the C extensions, and that plugins/ installs as agentenv_plugins."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["agentenv_host", "agentenv_host.*"], exclude=["agentenv_host.data.*"]),
        "agentenv_plugins",
        *(f"agentenv_plugins.{name}" for name in find_packages("plugins", exclude=["debian.guest.*"])),
    ],
    package_dir={"agentenv_host": "agentenv_host", "agentenv_plugins": "plugins"},
    cffi_modules=[
        "native/bindings.py:ext4",
        "native/bindings.py:spawn",
        "native/bindings.py:engine",
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
