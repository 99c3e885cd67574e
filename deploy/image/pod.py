"""What the image runs: `python -I -S -B pod.py COMMAND [ARG...]`."""

import sys

sys.path.append(__file__.removesuffix("pod.py") + "site-packages")

from nodepw_agent.cli.pod import main

sys.exit(main())
