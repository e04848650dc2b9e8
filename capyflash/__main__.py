import os
import sys

# `python -m` puts the working directory first on the path, where a user's `signal.py` or
# `queue.py` would take the place of the standard one. A clone of ours may stay.
if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from capyflash.cli.main import main

sys.exit(main())
