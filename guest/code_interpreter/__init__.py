"""The server behind E2B's code interpreter clients, which runs their code in Jupyter kernels."""
