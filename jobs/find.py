"""`objdisc find` for `ray job submit`; it takes the same options."""

from objdisc.cli import main

if __name__ == "__main__":
    main("find")
