"""`python -m pipeline.learn`: the command of `pipeline.mlagents`."""

import sys

from pipeline.mlagents import main

# A `pipeline-learn` script that an earlier release installed imports this name.
sys.modules["pipeline.learn.main"] = main

if __name__ == "__main__":
    main.main()
