import sys

from sb3_dueling_per.cli import main

sys.exit(main())
