import sys
from urllib.parse import unquote

from faultlab.rank.one_test.running import run

sys.exit(run(unquote(sys.argv[1], errors="surrogateescape")))
