"""`python -m lapilli.cli`."""

import sys

from lapilli.cli.main import main

sys.exit(main())
