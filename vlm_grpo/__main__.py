import sys

from vlm_grpo.cli import main

if __name__ == "__main__":
    sys.exit(main())
