"""``python -m xsoilcnn``."""

import sys

from xsoilcnn.cli import main

sys.exit(main())
