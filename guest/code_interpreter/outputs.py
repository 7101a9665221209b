"""Jupyter's messages, as the outputs that E2B's clients read. No I/O."""

import time
from typing import Any

Output = dict[str, object]

TABLE = "application/vnd.agentenv.table+json"
CHART = "application/vnd.agentenv.chart+json"
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE: "data",
    CHART: "chart",
}


def output_of(message: dict[str, Any]) -> Output | None:
    content = message["content"]
    match message["msg_type"]:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_result" | "display_data" | "update_display_data" as kind:
            return {"type": "result", "is_main_result": kind == "execute_result", **_formats(content["data"])}
        case "error":
            return error_output(content["ename"], content["evalue"], "\n".join(content["traceback"]))
    return None


def error_output(name: str, value: str, traceback: str = "") -> Output:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def _formats(bundle: dict[str, Any]) -> Output:
    formats = {FIELDS[kind]: value for kind, value in bundle.items() if kind in FIELDS}
    if extra := {kind: value for kind, value in bundle.items() if kind not in FIELDS}:
        formats["extra"] = extra
    # Programs written for E2B expect a string without the quotes of its repr.
    if isinstance(text := formats.get("text"), str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        formats["text"] = text[1:-1]
    return formats
