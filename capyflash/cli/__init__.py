"""The commands, their options and the report."""

from capyflash.flags import retired
from capyflash.flags import table as flags

__all__ = ["flags", "retired"]
