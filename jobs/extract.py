"""The `ray job submit` entry point of `objdisc extract`. It accepts the same options."""

from objdisc.cli import main

if __name__ == "__main__":
    main("extract")
