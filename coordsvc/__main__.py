import sys

from coordsvc.cli import main

sys.exit(main())
