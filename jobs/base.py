"""The `ray job submit` entry point of `objdisc base`. It accepts the same options."""

from objdisc.cli import main

if __name__ == "__main__":
    main("base")
