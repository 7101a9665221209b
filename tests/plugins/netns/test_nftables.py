import subprocess
import sys

PROGRAM = """
import os, resource
from agentenv_plugins.netns import nftables
from agentenv_plugins.netns.statements import Table

resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
descriptors = [os.dup(0) for _ in range(1100)]
nftables.run(Table("first").created())
nftables.run(Table("second").created(), never_lists=True)
os.fstat(descriptors[-1])
os.execvp("nft", ["nft", "list", "tables"])
"""


def test_rules_are_applied_in_a_process_with_over_a_thousand_descriptors():
    listed = subprocess.check_output(["unshare", "--net", sys.executable, "-P", "-c", PROGRAM], text=True)
    assert listed == "table ip first\ntable ip second\n"
