import sys

from jitcache.cli import main

sys.exit(main())
