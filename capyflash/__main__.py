import sys

from capyflash.cli.main import main

sys.exit(main())
