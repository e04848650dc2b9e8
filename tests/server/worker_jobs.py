"""Jobs that go wrong. A request worker imports them, so this file loads no torch."""

import os


def crash_until(frontend, body, folder, crashes):
    """Crashes until `folder` holds a mark of that many crashes."""
    if (count := len(os.listdir(folder))) < crashes:
        (folder / str(count)).touch()
        os.abort()
    return "survived"
