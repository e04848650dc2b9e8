"""`capyflash upgrade`: a version 2 `.ninfer` file into version 3."""

import logging
import os
from pathlib import Path

from capyflash.cli.arguments import Arguments
from capyflash.cli.progress import progress, stopping_cleanly
from capyflash.weights.ninfer.upgrade import Upgrade

log = logging.getLogger(__name__)


def run(arguments: Arguments) -> None:
    old, new = (Path(os.path.expanduser(arguments.flags[name])) for name in ("old", "new"))
    upgrade = Upgrade(old)
    with stopping_cleanly(), progress("Copying", upgrade.payload_bytes) as advance:
        upgrade.write(new, advance)
    log.info("wrote %s", new)
