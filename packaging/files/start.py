"""What the launchers run: `python -I -S -B start.py PROGRAM [ARG...]`."""

import sys

# `install` writes argv[0] into the units, so it must be the file that the user ran.
del sys.argv[0]
sys.path.append(__file__.removesuffix("start.py") + "site-packages")

from nodepw_agent.__main__ import main  # noqa: E402

sys.exit(main())
