"""What the release promised: later code reads its data, and keeps its API, commands, settings and names.

The files in `recorded/` were written by the released code. When a test here fails, change the product and not them.
"""

from pathlib import Path

COMMIT = "5f9ebd5f548718df7b403bd08799743c2acf2123"
RECORDED = Path(__file__).with_name("recorded")
