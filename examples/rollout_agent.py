"""A small coding agent, which group_rollouts.py runs inside each sandbox. Its arguments are a server and a model."""

import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

TURNS = 2
PROMPT = """The function in stats.py should return the median of a list of numbers, but its tests fail.
```python
{code}```
{errors}
Answer with the corrected file in a python code block, or with commands to run in a bash code block."""


def ask(url: str, model: str, messages: list[dict[str, str]]) -> str:
    """It needs no key and no id: the host adds both."""
    body = json.dumps({"model": model, "messages": messages, "max_tokens": 200, "temperature": 0.8}).encode()
    with urlopen(Request(f"{url}/chat/completions", body, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def main(url: str, model: str) -> str:
    messages: list[dict[str, str]] = []
    for turn in range(TURNS + 1):
        tests = subprocess.run([sys.executable, "-B", "test_stats.py"], capture_output=True, text=True)
        if tests.returncode == 0 or turn == TURNS:
            break
        prompt = PROMPT.format(code=Path("stats.py").read_text(), errors=tests.stderr[-300:])
        messages.append({"role": "user", "content": prompt})
        messages.append({"role": "assistant", "content": ask(url, model, messages)})
        if block := re.search(r"```(\w*)\n(.*?)```", messages[-1]["content"], re.DOTALL):
            if block[1] in ("bash", "sh"):
                subprocess.run(["bash", "-c", block[2]])
            else:
                Path("stats.py").write_text(block[2])
    return f"its tests {'fail' if tests.returncode else 'pass'} after turn {turn}"


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
