import sys

from disco_py.cli.main import main

sys.exit(main())
