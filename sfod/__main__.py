"""`python -m sfod` is the `sfod` command."""

import sys

from sfod.cli import main

sys.exit(main())
