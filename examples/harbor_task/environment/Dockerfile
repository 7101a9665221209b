FROM python:3.13-slim
WORKDIR /app
COPY stats.py /app/
RUN python3 -m py_compile stats.py
