"""The training loop: fork a group from a prepared task, let an agent work in each, and grade each in a clean sandbox.

The host needs an OpenAI-compatible server as a named service, as in docs/training.md. Then:

    pip install ./client
    eval "$(sudo .venv/bin/agentenv env)"
    python examples/group_rollouts.py --model NAME
"""

import argparse
import asyncio
import shlex
from contextlib import suppress
from pathlib import Path
from statistics import mean
from urllib.parse import urlsplit

from agentenv_client import AsyncSandbox, PlatformError, RolloutError

TASK = "/home/user/task"
FILES = {
    "stats.py": "def median(values):\n    return values[len(values) // 2]\n",
    "test_stats.py": "from stats import median\n\nassert median([3, 1, 2]) == 2\nassert median([1, 2]) == 1.5\n",
    "agent.py": Path(__file__).with_name("rollout_agent.py").read_text(),
}
HIDDEN_CASES = {(1, 2, 3): 2.0, (3, 1, 2): 2.0, (9, 1, 5, 7, 3): 5.0, (1, 2, 3, 4): 2.5}
"""The rollout's code runs in the grader too. So only the inputs go there, and the answers are compared here."""
SOLVE = f"from stats import median; print('', *[float(median(list(values))) for values in {list(HIDDEN_CASES)}])"


async def last_output(sandbox: AsyncSandbox, argv: list[str], timeout_s: int) -> str:
    command = f"{shlex.join(argv)} 2>&1 | tail -c 1000"  # a rollout may print without end
    return (await sandbox.commands.run(command, cwd=TASK, timeout=timeout_s)).stdout


async def grade(rollout: AsyncSandbox, task: str, timeout_s: int) -> float:
    options = {"template": task, "allow_internet_access": False, "timeout": 2 * timeout_s}
    async with await rollout.grader([f"{TASK}/stats.py"], **options) as grader:
        answers = (await last_output(grader, ["python3", "-c", SOLVE], timeout_s)).split()[-len(HIDDEN_CASES) :]
    return sum(map(str.__eq__, answers, map(str, HIDDEN_CASES.values()))) / len(HIDDEN_CASES)


async def roll_out(fork: AsyncSandbox | Exception, task: str, options: argparse.Namespace) -> tuple[float | None, str]:
    """A reward, or None if the platform failed, and a note."""
    if isinstance(fork, Exception):  # nothing of the rollout has run
        return None, f"not started: {fork}"
    try:
        async with fork:  # which kills it, and raises PlatformError if its host had failed it
            said = "it did not finish"
            with suppress(RolloutError):  # what it has written so far still counts
                said = await last_output(fork, ["python3", "agent.py", options.url, options.model], options.timeout)
            return await grade(fork, task, options.timeout), f"{fork.sandbox_id} {said[-100:].strip()!r}"
    except RolloutError as error:
        return 0.0, f"{fork.sandbox_id} {str(error)[:100]!r}"
    except PlatformError as error:
        return None, f"{fork.sandbox_id} {error}"


async def main(options: argparse.Namespace) -> None:
    network = {"allow_out": [urlsplit(options.url).hostname], "deny_out": ["0.0.0.0/0"]}
    async with await AsyncSandbox.create("base", network=network) as prepared:
        await prepared.files.write_files([{"path": f"{TASK}/{name}", "data": text} for name, text in FILES.items()])
        task = (await prepared.create_snapshot()).snapshot_id
        forks = await prepared.fork(count=options.count, timeout=4 * options.timeout)
    try:
        outcomes = await asyncio.gather(*(roll_out(fork, task, options) for fork in forks))
    finally:
        await AsyncSandbox.delete_snapshot(task)

    rewards = [reward for reward, _ in outcomes if reward is not None]
    for reward, note in outcomes:
        score = "masked" if reward is None else f"reward {reward:.2f}  advantage {reward - mean(rewards):+.2f}"
        print(f"{score:28}  {note}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Score a group of rollouts.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--url", default="http://inference.internal:18500/v1", help="the server, as guests see it")
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--timeout", type=int, default=300, help="seconds for an agent, and again for its grading")
    asyncio.run(main(parser.parse_args()))
