"""``python -m dfisher`` is the ``dfisher`` command."""

from dfisher.cli import main

if __name__ == "__main__":
    main()
