from objdisc.cli import main

main()
