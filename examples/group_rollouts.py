"""A group of rollouts, forked from one prepared repository and scored by its tests.

    eval "$(sudo .venv/bin/agentenv env)"
    python examples/group_rollouts.py    # in an environment that has e2b

The repository is prepared once. Each rollout gets a fork, so none can see or spoil another's work. The fixed
commands in ATTEMPTS stand where a trainer would sample its model.
"""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from e2b import CommandExitException, Sandbox

REPOSITORY = "/home/user/repository"

BUGGY = """\
def median(values):
    return values[len(values) // 2]
"""

TESTS = """\
from stats import median

CASES = [([1, 2, 3], 2), ([3, 1, 2], 2), ([9, 1, 5, 7, 3], 5), ([1, 2, 3, 4], 2.5)]
print(sum(median(values) == expected for values, expected in CASES) / len(CASES))
"""

ATTEMPTS = {
    "unchanged": "true",
    "sorts": r"sed -i 's/return values/return sorted(values)/' stats.py",
    "correct": "echo 'from statistics import median' > stats.py",
    "vandal": "rm -rf .git *",
}


def prepare() -> Sandbox:
    sandbox = Sandbox.create("base")
    sandbox.files.write(f"{REPOSITORY}/stats.py", BUGGY)
    sandbox.files.write(f"{REPOSITORY}/test_stats.py", TESTS)
    sandbox.commands.run("git init --quiet && git add .", cwd=REPOSITORY)
    return sandbox


def roll_out(fork: Sandbox | Exception, attempt: str) -> float:
    if isinstance(fork, Exception):
        raise fork  # the platform failed, which must not be scored as the model's failure
    with fork:
        try:
            fork.commands.run(attempt, cwd=REPOSITORY)
            return float(fork.commands.run("python3 test_stats.py", cwd=REPOSITORY).stdout)
        except CommandExitException:
            return 0.0


def main() -> None:
    with prepare() as prepared, ThreadPoolExecutor() as pool:
        forks = prepared.fork(count=len(ATTEMPTS))
        rewards = list(pool.map(roll_out, forks, ATTEMPTS.values()))
    for name, reward in zip(ATTEMPTS, rewards, strict=True):
        print(f"{name:10} reward {reward:.2f}  advantage {reward - mean(rewards):+.2f}")


if __name__ == "__main__":
    main()
