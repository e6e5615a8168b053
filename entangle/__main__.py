"""`python -m entangle`, the same as the `entangle` command."""

from entangle.cli import main

if __name__ == "__main__":
    main()
