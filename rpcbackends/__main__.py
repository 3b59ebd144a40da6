import sys

from rpcbackends.cli import main

sys.exit(main())
